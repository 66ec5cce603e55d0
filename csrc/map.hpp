// Element-wise programs over strided arrays, in one pass over memory.
//
// The arrays are cut into tiles small enough for the L1 cache. Each step of the program runs over a
// whole tile, from registers to a register, so interpretation costs one call for hundreds of elements.
// An operand whose tile is contiguous serves as its own register; any other is gathered into one.
#pragma once

#include <memory>

#include "view.hpp"

namespace ipusim {

// The first registers of a program, and the first views of a map. Temporaries follow the inputs.
enum Operand { kOut, kIndex, kFirstInput };

struct Instruction {
    Step step;
    int out;
    std::vector<int> in;
    uint64_t immediate;  // of a rounding step, the high half tells its random bits from those of other steps
};

// With an empty body, it copies its one input.
struct Program {
    std::vector<Instruction> prologue;  // gives the same values for every tile, so it is not repeated
    std::vector<Instruction> body;
    std::vector<Link> chain;  // the body once more, if it can be run that faster way
    float overflow;           // what a half result out of range becomes in the chain
    int registers;
    std::vector<bool> varying;  // of each input; one that does not vary is read once
    bool indexed;               // whether any step reads the logical index
    bool streaming;  // whether it keeps no more than kChainStride elements of any constant or temporary
};
using SharedProgram = std::shared_ptr<Program>;

class Map {
public:
    Map(SharedProgram program, Space operands);

    // `shifts`, if given, moves each view by so many bytes for this run.
    void run(uint64_t seed, const Index* shifts = nullptr) const;

private:
    void choose_tile();
    template <class Visit>
    void for_tiles(const Claim& claim, Visit visit) const;
    void copy_tiles(const Claim& claim, const Index* shifts) const;
    void compute_tiles(const Claim& claim, const Index* shifts, uint64_t seed) const;

    SharedProgram program_;
    Space space_;                   // of rank 2 or more; a tile spans the last two axes
    Index rows_ = 1, columns_ = 1;  // of a whole tile
    Space tiles_;                   // the same views, with a tile for an element
};

// Runs a program of one input that reads no index.
void convert(const SharedProgram& program, const Dims& shape, const View& to, const View& from);

}  // namespace ipusim
