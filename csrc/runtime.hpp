// What all kernels share: the chosen instruction set, the threads and the scratch memory.
#pragma once

#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "isa.hpp"

namespace ipusim {

// Reaches Python as ipusim.Error.
struct Refusal : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// The instruction sets that this CPU has, the best last. The best is in use until another is selected.
std::vector<std::string> isa_names();
const Isa& isa();

// Applies IPUSIM_ISA and IPUSIM_THREADS.
void configure(int default_threads);

// A step such as "add.f32". It follows the selected instruction set.
class Step {
public:
    explicit Step(const std::string& name);
    StepFn function() const;

private:
    size_t number_;
};

// Gives a thread its next range of work, or returns false when there is none left.
using Claim = std::function<bool(Index& begin, Index& end)>;

// Calls `worker` on some threads, which between them claim [0, count) in ranges of `grain`.
// While the pool is in use, as it is inside a worker, the caller does all the work itself.
void share_out(Index count, Index grain, const std::function<void(const Claim&)>& worker);

// Each thread has one buffer for each use. It only grows, and is valid until that thread next asks for it.
enum class Use { Registers, Padded, Totals, Left, Right, Product, Wire, Count };
Index scratch(Use use, Index bytes);

template <class T = void>
T* pointer(Index address) {
    return reinterpret_cast<T*>(address);
}

inline Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
inline Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

}  // namespace ipusim
