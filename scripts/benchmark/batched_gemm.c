// Preloaded with OpenBLAS into the peers. PyTorch's MKL build calls this for torch.bmm, and OpenBLAS's own version
// crashes on small matrices. Like PyTorch's OpenBLAS build, it multiplies one pair at a time.
#include <omp.h>

void cblas_sgemm(int, int, int, int, int, int, float, const float*, int, const float*, int, float, float*, int);

void cblas_sgemm_batch(int layout, const int* trans_a, const int* trans_b, const int* m, const int* n, const int* k,
                       const float* alpha, const float** a, const int* lda, const float** b, const int* ldb,
                       const float* beta, float** c, const int* ldc, int groups, const int* sizes) {
  for (int g = 0, first = 0; g < groups; first += sizes[g++]) {
#pragma omp parallel for if (sizes[g] >= omp_get_max_threads())
    for (int i = first; i < first + sizes[g]; ++i) {
      cblas_sgemm(layout, trans_a[g], trans_b[g], m[g], n[g], k[g], alpha[g], a[i], lda[g], b[i], ldb[g], beta[g], c[i],
                  ldc[g]);
    }
  }
}
