// As much of the CUDA runtime as an exported program uses, on top of the emulator.
// A "cubin" holds the path of the kernel's emulated library. Every graph is said to take a second.
#pragma once

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <string>
#include <vector>

#include "machine.h"

#define CUDART_VERSION 12080

struct dim3 {
  u32 x, y, z;
  dim3(u32 x, u32 y = 1, u32 z = 1) : x(x), y(y), z(z) {}
};
struct Call { emulator::Launch launch; std::string parameters; };
struct CUstream_st { std::vector<Call>* captured; };
using cudaStream_t = CUstream_st*;
using cudaGraph_t = std::vector<Call>*;
using cudaGraphExec_t = cudaGraph_t;
using cudaEvent_t = int;
using cudaLibrary_t = void*;
using cudaKernel_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorUnknown };
enum {
  cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaStreamCaptureModeGlobal, cudaLaunchAttributeClusterDimension,
  cudaLaunchAttributeProgrammaticStreamSerialization, cudaFuncAttributeMaxDynamicSharedMemorySize,
};
struct cudaLaunchAttribute { int id; union { uint3 clusterDim; int programmaticStreamSerializationAllowed; } val; };
struct cudaLaunchConfig_t { dim3 grid, block; size_t shared; cudaStream_t stream; cudaLaunchAttribute* attrs; u32 numAttrs; };

inline const char* fault;
inline const char* cudaGetErrorString(cudaError_t) { return fault; }
inline cudaError_t status(const char* message) { return (fault = message) ? cudaErrorUnknown : cudaSuccess; }
inline cudaError_t run(Call call) { return call.launch.parameters = call.parameters.data(), status(emulator_launch(call.launch)); }

template <class T> cudaError_t cudaMalloc(T** to, size_t bytes) { return *to = (T*)memset(aligned_alloc(256, bytes), 0xff, bytes), cudaSuccess; }
inline cudaError_t cudaFree(void* memory) { return free(memory), cudaSuccess; }
inline cudaError_t cudaMemset(void* to, int byte, size_t bytes) { return memset(to, byte, bytes), cudaSuccess; }
inline cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, int) { return memcpy(to, from, bytes), cudaSuccess; }

inline cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const char* path, ...) { return *library = dlopen(path, RTLD_NOW), status(dlerror()); }
inline cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t library, ...) { return *kernel = dlsym(library, "emulated_kernel"), cudaSuccess; }
inline cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, void* function, void** arguments) {
  const auto kernel = static_cast<emulator::Kernel*>(function);
  const auto [x, y, z] = config->grid;
  const Call call = {{kernel->run, nullptr, 0, {x, y, z}, config->block.x, u32(config->shared)}, {(char*)*arguments, kernel->parameter_bytes}};
  return config->stream && config->stream->captured ? config->stream->captured->push_back(call), cudaSuccess : run(call);
}

inline cudaError_t cudaStreamCreate(cudaStream_t* stream) { return *stream = new CUstream_st{}, cudaSuccess; }
inline cudaError_t cudaStreamBeginCapture(cudaStream_t stream, int) { return stream->captured = new std::vector<Call>, cudaSuccess; }
inline cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) { return *graph = stream->captured, *stream = {}, cudaSuccess; }
inline cudaError_t cudaGraphInstantiate(cudaGraphExec_t* to, cudaGraph_t graph, int) { return *to = graph, cudaSuccess; }
inline cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t) {
  for (const Call& call : *graph) if (run(call)) return cudaErrorUnknown;
  return cudaSuccess;
}
inline cudaError_t cudaEventElapsedTime(float* milliseconds, ...) { return *milliseconds = 1000, cudaSuccess; }

#define DOES_NOTHING(name) inline cudaError_t name(...) { return cudaSuccess; }
DOES_NOTHING(cudaDeviceSynchronize)
DOES_NOTHING(cudaEventCreate)
DOES_NOTHING(cudaEventRecord)
DOES_NOTHING(cudaFuncSetAttribute)
DOES_NOTHING(cudaLibraryUnload)
