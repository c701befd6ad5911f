// Three-dimensional linear algebra for stain separation.
#pragma once

#include <array>
#include <cmath>

namespace bcsdk {

using Vector3 = std::array<double, 3>;

inline Vector3 operator*(double scale, Vector3 a) {
  return {scale * a[0], scale * a[1], scale * a[2]};
}
inline Vector3 operator+(Vector3 a, Vector3 b) { return {a[0] + b[0], a[1] + b[1], a[2] + b[2]}; }
inline Vector3 operator-(Vector3 a, Vector3 b) { return a + -1 * b; }
inline double dot(Vector3 a, Vector3 b) { return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]; }
inline double compute_norm(Vector3 a) { return std::sqrt(dot(a, a)); }

inline Vector3 cross(Vector3 a, Vector3 b) {
  return {a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]};
}

// The zero vector is returned unchanged.
inline Vector3 normalize_vector(Vector3 a) {
  return compute_norm(a) > 0 ? 1 / compute_norm(a) * a : a;
}

// Returns the eigenvector with the smallest eigenvalue of a symmetric matrix, by Jacobi rotations.
inline Vector3 find_min_eigenvector(std::array<Vector3, 3> matrix) {
  std::array<Vector3, 3> eigenvectors{{{1, 0, 0}, {0, 1, 0}, {0, 0, 1}}};
  // Convergence is quadratic: six sweeps reach the precision of a double.
  for (int rotation = 0; rotation < 6 * 3; ++rotation) {
    const int p = rotation % 3, q = (p + 1) % 3;
    const double off_diagonal = matrix[p][q], gap = (matrix[q][q] - matrix[p][p]) / 2;
    if (std::abs(off_diagonal) <= 1e-17 * (std::abs(matrix[p][p]) + std::abs(matrix[q][q])))
      continue;
    const double tangent =
        off_diagonal /
        (gap + std::copysign(std::sqrt(gap * gap + off_diagonal * off_diagonal), gap));
    const double cosine = 1 / std::sqrt(1 + tangent * tangent), sine = tangent * cosine;
    const auto apply_rotation = [&](auto& a, auto& b) {
      const auto rotated_a = cosine * a - sine * b;
      b = sine * a + cosine * b;
      a = rotated_a;
    };
    apply_rotation(matrix[p], matrix[q]);
    for (Vector3& row : matrix) apply_rotation(row[p], row[q]);
    apply_rotation(eigenvectors[p], eigenvectors[q]);
  }
  int min_index = 0;
  for (int i = 1; i < 3; ++i)
    if (matrix[i][i] < matrix[min_index][min_index]) min_index = i;
  return eigenvectors[min_index];
}

}  // namespace bcsdk
