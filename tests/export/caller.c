// A user's program, with two products: x = first b, then y = 2 second x + bias + 3 y. It prints y.
#include <cuda_runtime.h>
#include <stdio.h>
#include <stdlib.h>

#include "first/product.h"
#include "second/product.h"

static void check(const char* error) {
  if (error) exit(puts(error));
}

static float* counting(int count) {
  float host[64], *device;
  for (int i = 0; i < count; i++) host[i] = i;
  cudaMalloc((void**)&device, sizeof host);
  cudaMemcpy(device, host, count * sizeof(float), cudaMemcpyHostToDevice);
  return device;
}

int main(void) {
  gsparse_first* first;
  gsparse_second* second;
  check(gsparse_first_create(&first, "first/matrix.bin"));
  check(gsparse_second_create(&second, "second/matrix.bin"));
  float *b = counting(GSPARSE_FIRST_K), *x = counting(GSPARSE_FIRST_M), *y = counting(GSPARSE_SECOND_M);
  check(gsparse_first_multiply(first, b, x, NULL, 1, 0, NULL));
  check(gsparse_second_multiply(second, x, y, counting(GSPARSE_SECOND_M), 2, 3, NULL));

  float result[GSPARSE_SECOND_M];
  cudaMemcpy(result, y, sizeof result, cudaMemcpyDeviceToHost);
  for (int i = 0; i < GSPARSE_SECOND_M; i++) printf("%g\n", result[i]);
  puts(gsparse_first_multiply(first, b + 1, x, NULL, 1, 0, NULL));
  gsparse_first_destroy(first);
  gsparse_second_destroy(second);
  return 0;
}
