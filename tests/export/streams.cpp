// Calls one product on two streams and in two graphs at once, and prints each C. Then it replays a graph whose product is gone.
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "shared/product.h"

constexpr int M = GSPARSE_SHARED_M, K = GSPARSE_SHARED_K, EAGER = 2, USERS = 4, ROUNDS = 20;

void check(const char* error) {
  if (error) fprintf(stderr, "%s\n", error), exit(1);
}
void check(cudaError_t error) { check(error ? cudaGetErrorString(error) : nullptr); }

void print(const float* c) {
  std::vector<float> copy(M);
  check(cudaDeviceSynchronize());
  check(cudaMemcpy(copy.data(), c, 4 * M, cudaMemcpyDeviceToHost));
  for (float each : copy) printf("%.9g ", each);
  puts("");
}

int main() {
  gsparse_shared* product;
  check(gsparse_shared_create(&product, "shared/matrix.bin"));
  float *b[USERS], *c[USERS];
  cudaStream_t streams[USERS];
  cudaGraph_t graphs[USERS];
  cudaGraphExec_t instances[USERS];
  const auto multiply = [&](int i) { check(gsparse_shared_multiply(product, b[i], c[i], nullptr, 1, 0, streams[i])); };
  for (int i = 0; i < USERS; i++) {
    check(cudaStreamCreate(&streams[i]));
    check(cudaMalloc(&b[i], 4 * K));
    check(cudaMalloc(&c[i], 4 * M));
    check(cudaMemcpy(b[i], std::vector<float>(K, i + 1).data(), 4 * K, cudaMemcpyHostToDevice));
    if (i < EAGER) continue;
    check(cudaStreamBeginCapture(streams[i], cudaStreamCaptureModeGlobal));
    multiply(i), multiply(i);
    check(cudaStreamEndCapture(streams[i], &graphs[i]));
    check(cudaGraphInstantiate(&instances[i], graphs[i], 0));
  }

  for (int round = 0; round < ROUNDS; round++) {
    for (int i = 0; i < USERS; i++) i < EAGER ? multiply(i) : check(cudaGraphLaunch(instances[i], streams[i]));
  }
  for (const float* each : c) print(each);

  const char* overlap = gsparse_shared_multiply(product, b[0], b[0], nullptr, 1, 0, streams[0]);
  gsparse_shared_destroy(product);
  check(cudaMemset(c[EAGER], 0xff, 4 * M));
  check(cudaGraphLaunch(instances[EAGER], streams[EAGER]));
  print(c[EAGER]);

  cudaGraphExec_t second;
  printf("%s\n%s\n", overlap, cudaGraphInstantiate(&second, graphs[EAGER], 0) ? "refused" : "accepted");
  for (int i = EAGER; i < USERS; i++) check(cudaGraphExecDestroy(instances[i])), check(cudaGraphDestroy(graphs[i]));
  gsparse_shared_destroy(nullptr);
}
