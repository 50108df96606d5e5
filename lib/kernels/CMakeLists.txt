find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(hwy REQUIRED)
trainer_library(kernels PUBLIC trainer_device PRIVATE OpenMP::OpenMP_CXX hwy::hwy)
target_sources(trainer_kernels PRIVATE cpu/backend.cpp cpu/attention.cpp cpu/product.cpp)

# The CPU's drivers, once for each instruction set. The program picks one when it starts.
function(cpu_drivers isa level)
  add_library(trainer_kernels_${isa} OBJECT cpu/drivers.cpp)
  target_compile_options(trainer_kernels_${isa} PRIVATE -march=${level} -fno-math-errno -ffp-contract=fast)
  target_compile_definitions(trainer_kernels_${isa} PRIVATE TRAINER_ISA=${isa} TRAINER_ISA_NAME="${isa}"
                             HWY_COMPILE_ONLY_STATIC HWY_DISABLE_PCLMUL_AES)
  target_link_libraries(trainer_kernels_${isa} PRIVATE trainer_device OpenMP::OpenMP_CXX hwy::hwy)
  target_sources(trainer_kernels PRIVATE $<TARGET_OBJECTS:trainer_kernels_${isa}>)
endfunction()
cpu_drivers(baseline x86-64-v2)
cpu_drivers(avx2 x86-64-v3)
cpu_drivers(avx512 x86-64-v4)

if(TRAINER_ONEDNN)
  find_package(dnnl REQUIRED)
  target_sources(trainer_kernels PRIVATE cpu/onednn_product.cpp)
  target_link_libraries(trainer_kernels PRIVATE DNNL::dnnl)
  set_property(SOURCE cpu/product.cpp APPEND PROPERTY COMPILE_DEFINITIONS TRAINER_ONEDNN)
endif()

if(TRAINER_CUDA)
  trainer_cuda_part(kernels kernels.cpp libtorch CUDA::cublas CUDA::cublasLt)
endif()
