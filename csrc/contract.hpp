// Sums of products of two strided arrays: matmuls, and convolutions of a view of patches.
//
// The work is cut into blocks by shape alone, and each block is one single-threaded BLAS call on our
// pool. A block of an operand is used where it lies if BLAS can read it there; otherwise it is widened
// and packed into scratch memory first, which for a convolution is im2col. Sums that are kept in half
// take a kernel of our own in place of BLAS.
#pragma once

#include "map.hpp"

namespace ipusim {

// The inner loop of numpy.matmul for one dtype. It is how we reach whichever BLAS NumPy has.
using MatmulLoop = void (*)(char** operands, const Index* extents, const Index* strides, void*);

struct Multiplier {
    MatmulLoop loop;
    Index itemsize;             // of the dtype in which products are summed
    SharedProgram left, right;  // convert the operands to that dtype
    SharedProgram zero, add;    // start and continue a sum
    SharedProgram finish;       // rounds it to the output's dtype
    Runs runs;                  // of length 0, unless the running sums are halves
};

class Contraction {
public:
    enum { kLeft = kFirstInput, kRight };

    // The views are out, its index and both operands. Axes along which out does not move are summed.
    Contraction(Multiplier multiplier, Space operands);

    // `shifts` moves each view by so many bytes for this run.
    void run(uint64_t seed, const Index* shifts) const;

private:
    enum Role { kBatch, kRow, kColumn, kDepth };

    void choose_block();
    Index block_work() const;
    Index volume(const Dims& shape, Role role) const;
    Dims only(const Dims& shape, Role a, Role b) const;
    bool as_matrix(const Dims& shape, const View& view, Role rows, Role columns, Patch& matrix) const;
    View packed(const Dims& shape, Role outer, Role inner, Index address) const;
    Patch operand(const Dims& shape, const View& view, Role free, const SharedProgram& widen, Use use) const;
    void multiply_in_half(const Space& block, const View& sum) const;
    void multiply(Index task, uint64_t seed, const Index* shifts) const;

    Multiplier multiplier_;
    Space space_;
    std::vector<Role> roles_;
    Dims block_;
    Dims tasks_, passes_;  // blocks along each axis: those that are not summed, and those that are
};

}  // namespace ipusim
