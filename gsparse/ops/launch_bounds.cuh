// Returns `wanted`, or as many blocks as a multiprocessor of this GPU holds if that is fewer. If a launch bound asks for
// more blocks than that, ptxas ignores it, and the kernel loses its budget of registers.
constexpr int resident_blocks(int threads, int wanted) {
#if __CUDA_ARCH__ == 750
  const int max_warps = 32, max_blocks = 16;
#elif __CUDA_ARCH__ >= 860 && __CUDA_ARCH__ < 890
  const int max_warps = 48, max_blocks = 16;
#elif __CUDA_ARCH__ == 890 || __CUDA_ARCH__ == 1010 || __CUDA_ARCH__ >= 1100
  const int max_warps = 48, max_blocks = 24;
#else
  const int max_warps = 64, max_blocks = 32;
#endif
  const int by_warps = max_warps / ((threads + 31) / 32), limit = by_warps < max_blocks ? by_warps : max_blocks;
  return wanted < limit ? wanted : limit;
}
