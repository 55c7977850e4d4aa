# SPDX-License-Identifier: Apache-2.0
"""FuseStep's package for Spack, whose names all come from one import."""

from pathlib import Path

from spack.package import *

INTEL_GPUS = ("intel_gen", "intel_dg1", "intel_xehp", "intel_pvc")


class Fusestep(CMakePackage, CudaPackage, ROCmPackage):
    """Fused optimizers for HPC training codes, written as Kokkos kernels, with mixed precision,
    state sharded over MPI, and HDF5 checkpoints that restart on any number of ranks."""

    # The checkout that holds this file.
    git = Path(__file__).resolve().parents[3].as_uri()
    test_requires_compiler = True

    license("Apache-2.0")

    version("main", branch="main")
    version("0.3.0", commit="68912f2a805d752c3f55bac9ed6e0e4b94a1b06e")
    version("0.2.0", commit="7a45e64998e551b0169179351b9520619eceb657")

    variant("mpi", default=True, description="Shard optimizers over MPI ranks")
    variant("hdf5", default=True, description="Save and load checkpoints")
    variant("muon", default=True, description="Build Muon and SOAP, with Kokkos Kernels and LAPACK")
    variant("fortran", default=False, description="Build the Fortran module")
    variant("python", default=False, description="Build the Python package")
    variant("openmp", default=True, description="Use Kokkos's OpenMP backend on the CPU")
    variant("sycl", default=False, description="Use Kokkos's SYCL backend")
    variant(
        "intel_gpu_arch",
        default="none",
        values=("none", *INTEL_GPUS),
        when="+sycl",
        description="Intel GPU architecture",
    )
    for gpu in ("+cuda", "+rocm"):
        variant("nccl", default=True, when=gpu, description="Shard through NCCL or RCCL")
    variant("shared", default=True, description="Build a shared library")

    conflicts("+cuda +rocm")
    conflicts("+cuda +sycl")
    conflicts("+rocm +sycl")
    conflicts("+cuda cuda_arch=none", msg="Kokkos needs the GPU's cuda_arch")

    depends_on("c", type="build")
    depends_on("cxx", type="build")
    depends_on("fortran", type="build", when="+fortran")
    depends_on("cmake@3.25:", type="build")

    depends_on("kokkos@4.5:5")
    conflicts("^kokkos@:4.7.00", when="+cuda ^cuda@13:", msg="CUDA 13 needs Kokkos 4.7.01")
    conflicts("^kokkos@4.6:4.7.02,5.0.0", when="+rocm", msg="this Kokkos uses hipMallocAsync")
    depends_on("kokkos+pic", when="+shared")
    depends_on("kokkos+pic", when="+python")
    depends_on("kokkos+serial", when="~openmp")
    # FuseStep runs on Kokkos's default execution space, so Kokkos must have no other backend.
    for backend in ("openmp", "cuda", "rocm", "sycl"):
        depends_on(f"kokkos+{backend}", when=f"+{backend}")
        depends_on(f"kokkos~{backend}", when=f"~{backend}")
    depends_on("kokkos+wrapper", when="+cuda %gcc")
    for arch in CudaPackage.cuda_arch_values:
        depends_on(f"kokkos cuda_arch={arch}", when=f"+cuda cuda_arch={arch}")
        depends_on(f"nccl cuda_arch={arch}", when=f"+nccl +cuda cuda_arch={arch}")
    for arch in ROCmPackage.amdgpu_targets:
        depends_on(f"kokkos amdgpu_target={arch}", when=f"+rocm amdgpu_target={arch}")
    for arch in INTEL_GPUS:
        depends_on(f"kokkos intel_gpu_arch={arch}", when=f"+sycl intel_gpu_arch={arch}")

    depends_on("mpi", when="+mpi")
    depends_on("nccl@2.7:", when="+nccl +cuda")
    depends_on("rccl", when="+nccl +rocm")
    with when("+hdf5"):
        depends_on("hdf5@1.10.7:")
        depends_on("nlohmann-json@3", type="build")
    with when("+muon"):
        depends_on("blas")
        depends_on("kokkos-kernels@4.5:")
        depends_on("lapack")
        depends_on("onednn@3: cpu_runtime=omp", when="~cuda~rocm")
        depends_on("rocblas", when="+rocm")
        # Each of Kokkos's threads calls the BLAS, which must then start no threads of its own.
        conflicts("^openblas threads=pthreads")
    with when("+python"):
        extends("python@3.11:")
        depends_on("py-nanobind@2.5:2", type="build")

    def cmake_args(self) -> list[str]:
        spec = self.spec
        arguments = [
            self.define_from_variant("BUILD_SHARED_LIBS", "shared"),
            self.define_from_variant("FUSESTEP_ENABLE_MPI", "mpi"),
            self.define_from_variant("FUSESTEP_ENABLE_HDF5", "hdf5"),
            self.define_from_variant("FUSESTEP_ENABLE_KOKKOS_KERNELS", "muon"),
            self.define("FUSESTEP_ENABLE_NCCL", spec.satisfies("+nccl")),
            self.define_from_variant("FUSESTEP_BUILD_FORTRAN", "fortran"),
            self.define_from_variant("FUSESTEP_BUILD_PYTHON", "python"),
            self.define_from_variant("FUSESTEP_BUILD_TOOLS", "hdf5"),
            self.define("FUSESTEP_BUILD_TESTS", False),
            self.define("FUSESTEP_BUILD_EXAMPLES", False),
            self.define("FUSESTEP_BUILD_BENCHMARKS", False),
        ]
        if spec.satisfies("+muon"):
            arguments.append(self.define("BLAS_LIBRARIES", spec["blas"].libs.joined(";")))
            arguments.append(self.define("LAPACK_LIBRARIES", spec["lapack"].libs.joined(";")))
        return arguments + self.compiler_args()

    def compiler_args(self) -> list[str]:
        """Kokkos's device code needs the compiler that built Kokkos."""
        if self.spec.satisfies("^kokkos+wrapper"):
            compiler = self.spec["kokkos-nvcc-wrapper"].prefix.bin.nvcc_wrapper
        elif self.spec.satisfies("+rocm ^kokkos~cmake_lang"):
            compiler = self.spec["hip"].prefix.bin.hipcc
        else:
            return []
        return [self.define("CMAKE_CXX_COMPILER", compiler)]

    @run_after("install", when="+python")
    def install_python_package(self) -> None:
        """CMake installs only the extension, since pip adds the Python files by itself."""
        sources = join_path(self.stage.source_path, "src/bindings/python/fusestep")
        install_tree(sources, join_path(python_platlib, "fusestep"))
        cmake(
            "--install", self.build_directory, "--component", "python", "--prefix", python_platlib
        )

    @run_after("install")
    def keep_smoke_tests(self) -> None:
        cache_extra_test_sources(
            self, ["examples/minimal.cpp", "examples/c/minimal.c", "spack/smoke"]
        )

    def test_programs(self) -> None:
        """build and run a C++ and a C program against the installed library"""
        sources = join_path(self.test_suite.current_test_cache_dir, "spack/smoke")
        prefixes = [dependency.prefix for dependency in self.spec.traverse(deptype="link")]
        cmake = self.spec["cmake"].command
        cmake(
            "-S",
            sources,
            "-B",
            "smoke",
            self.define("CMAKE_PREFIX_PATH", prefixes),
            *self.compiler_args(),
        )
        cmake("--build", "smoke")
        for program in ("minimal_cpp", "minimal_c"):
            assert "w = 3.000" in Executable(join_path("smoke", program))(output=str)

    def test_python(self) -> None:
        """import the Python package"""
        if self.spec.satisfies("~python"):
            raise SkipTest("the package was built without Python")
        python = self.spec["python"].command
        assert "FuseStep" in python(
            "-c", "import fusestep; print(fusestep.build_info())", output=str
        )
