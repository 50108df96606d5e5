#include "privacy/convolution.h"

#include <complex>
#include <numbers>

// The FFT libraries at hand come with LibTorch, which the CPU build does not load. A convolution needs only this pair
// of transforms, which can leave the spectrum in bit-reversed order.
namespace trainer {
namespace {

using Complex = std::complex<double>;

/// Calls `butterfly` for the pairs that lie `half` apart.
template <class Butterfly>
void pass(std::vector<Complex>& values, const std::vector<Complex>& roots, size_t half, Butterfly butterfly) {
  const size_t stride = roots.size() / half;
  for (size_t block = 0; block < values.size(); block += 2 * half) {
    for (size_t i = 0; i < half; ++i) butterfly(values[block + i], values[block + half + i], roots[i * stride]);
  }
}

}  // namespace

std::vector<double> cyclic_power(std::span<const double> masses, int64_t count) {
  const size_t size = masses.size();
  std::vector<Complex> roots(size / 2);
  for (size_t i = 0; i < roots.size(); ++i) {
    roots[i] = std::polar(1.0, 2 * std::numbers::pi * static_cast<double>(i) / static_cast<double>(size));
  }
  std::vector<Complex> values(masses.begin(), masses.end());
  for (size_t half = size / 2; half > 0; half /= 2) {
    pass(values, roots, half, [](Complex& a, Complex& b, Complex root) {
      const Complex difference = a - b;
      a += b;
      b = difference * root;
    });
  }
  const auto power = static_cast<double>(count);
  const double vanishing = std::pow(1e-50, 1 / power);
  for (Complex& value : values) value = std::norm(value) < vanishing ? 0 : std::pow(value, power);
  for (size_t half = 1; half < size; half *= 2) {
    pass(values, roots, half, [](Complex& a, Complex& b, Complex root) {
      const Complex turned = b * std::conj(root);
      b = a - turned;
      a += turned;
    });
  }
  std::vector<double> sums(size);
  for (size_t i = 0; i < size; ++i) sums[i] = values[i].real() / static_cast<double>(size);
  return sums;
}

}  // namespace trainer
