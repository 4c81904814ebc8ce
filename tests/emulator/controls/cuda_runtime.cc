// Stands in for the CUDA runtime under the CuTe DSL's host code, and hands each launch to cute.py.
#include <cstdlib>

using OnLaunch = void (*)(const void* config, void** parameters);
static OnLaunch on_launch;

#define SUCCEEDS(name) \
  int name() { return 0; }
#define IS_NOT_CALLED(name) \
  void name() { abort(); }

extern "C" {
void set_on_launch(OnLaunch function) { on_launch = function; }
int _cudaLaunchKernelEx(const void* config, void*, void** parameters) {
  return on_launch(config, parameters), 0;
}
int _cudaGetDevice(int* device) { return *device = 0; }

SUCCEEDS(_cudaSetDevice)
SUCCEEDS(cuda_dialect_init_library_once)
SUCCEEDS(cuda_dialect_unload_library_once)

// These load the machine code, or report that a call above has failed.
IS_NOT_CALLED(_cudaLibraryLoadData)
IS_NOT_CALLED(_cudaLibraryGetKernel)
IS_NOT_CALLED(_cuKernelGetAttribute)
IS_NOT_CALLED(_cudaDeviceGetAttribute)
IS_NOT_CALLED(_cudaFuncSetAttribute)
IS_NOT_CALLED(_cudaKernelSetAttributeForDevice)
IS_NOT_CALLED(CuteDSLRT_TVMFFISetRaisedCudaError)
}
