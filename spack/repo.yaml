repo:
  namespace: fusestep
