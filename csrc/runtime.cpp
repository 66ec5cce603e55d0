#include "runtime.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <utility>

namespace ipusim {
namespace {

// Instruction sets ------------------------------------------------------------------------------

struct Table {
    std::string name;
    const Isa* isa;
    std::vector<StepFn> steps;
};

std::unordered_map<std::string, size_t> step_numbers;

Table load(const char* name, const Isa& isa) {
    static std::vector<StepFn> steps;
    steps.clear();
    isa.list_steps([](const char* op, const char* type, StepFn function) {
        step_numbers[std::string(op) + "." + type] = steps.size();
        steps.push_back(function);
    });
    return {name, &isa, steps};
}

const std::vector<Table> tables = [] {
    std::vector<Table> found{load("portable", portable)};
#ifdef __x86_64__
    __builtin_cpu_init();
    // Every CPU with these has F16C.
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
    found.push_back(load("avx2", avx2));
    if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq"))
        found.push_back(load("avx512", avx512));
#endif
    return found;
}();

std::atomic<const Table*> selected{&tables.back()};

// Threads ---------------------------------------------------------------------------------------

// Each thread starts on its own share, which its cache may still hold from the last kernel, and then
// helps with the others. So a thread that wakes late delays nobody.
struct Job {
    struct alignas(64) Share {
        std::atomic<Index> taken{0};
    };

    const std::function<void(const Claim&)>& worker;
    Index count, grain;
    std::vector<Share> shares;
    std::atomic<bool> failed{false};
    std::exception_ptr failure{};

    void work(Index thread) noexcept try {
        const Index n = shares.size(), ranges = ceil_div(count, grain);
        Index turn = thread;
        worker([&](Index& begin, Index& end) {
            for (; turn < thread + n; ++turn) {
                const Index share = turn % n, range = ranges * share / n + shares[share].taken++;
                if (range >= ranges * (share + 1) / n) continue;
                begin = range * grain, end = std::min(count, begin + grain);
                return true;
            }
            return false;
        });
    } catch (...) {
        if (!failed.exchange(true)) failure = std::current_exception();
    }
};

class Pool {
public:
    // Returns false, having done nothing, if another job is running.
    bool try_run(Job& job) {
        if (busy_.exchange(true)) return false;
        struct Release {
            std::atomic<bool>& busy;
            ~Release() { busy = false; }
        } release{busy_};
        for (; workers_ + 1 < job.shares.size(); ++workers_)
            std::thread(&Pool::serve, this, workers_ + 1).detach();
        job_ = &job;
        {
            std::lock_guard lock(mutex_);
            ++generation_;
        }
        posted_.notify_all();
        job.work(0);
        job_ = nullptr;
        while (visitors_ != 0) std::this_thread::yield();
        return true;
    }

private:
    // Longer than the gap between two kernels of a model, and shorter than anyone would notice.
    static constexpr std::chrono::microseconds kPatience{300};

    void serve(size_t thread) {
        for (uint64_t seen = 0;;) {
            seen = generation_;
            ++visitors_;
            Job* const job = job_;
            const bool wanted = !job || thread < job->shares.size();
            if (job && wanted) job->work(thread);
            --visitors_;
            const auto bedtime = std::chrono::steady_clock::now() + kPatience;
            while (wanted && generation_ == seen && std::chrono::steady_clock::now() < bedtime)
                std::this_thread::yield();
            if (generation_ != seen) continue;
            std::unique_lock lock(mutex_);
            posted_.wait(lock, [&] { return generation_ != seen; });
        }
    }

    std::atomic<bool> busy_{false};
    std::atomic<Job*> job_{nullptr};
    std::atomic<uint64_t> generation_{0};
    std::atomic<int> visitors_{0};  // workers that may be holding `job_`
    size_t workers_ = 0;
    std::mutex mutex_;
    std::condition_variable posted_;
};

// Never destroyed, since its threads outlive main. A forked child has none of them, so it starts afresh.
Pool* pool = [] {
    pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
    return new Pool;
}();

constexpr int kMostThreads = 1024;
std::atomic<int> threads{1};

}  // namespace

std::vector<std::string> isa_names() {
    std::vector<std::string> names;
    for (const Table& table : tables) names.push_back(table.name);
    return names;
}

void configure(int default_threads) {
    const auto setting = [](const char* name) {
        const char* value = std::getenv(name);
        return std::string(value ? value : "");
    };
    const std::string count = setting("IPUSIM_THREADS"), name = setting("IPUSIM_ISA");
    int wanted = std::min(default_threads, kMostThreads);
    if (!count.empty()) {
        const auto [end, error] = std::from_chars(count.data(), count.data() + count.size(), wanted);
        if (error != std::errc{} || *end != 0 || wanted < 1 || wanted > kMostThreads)
            throw Refusal("IPUSIM_THREADS must be a whole number from 1 to " + std::to_string(kMostThreads));
    }
    const auto table = std::find_if(tables.rbegin(), tables.rend(),
                                    [&](const Table& t) { return name.empty() || t.name == name; });
    if (table == tables.rend()) {
        std::string choices;
        for (const Table& t : tables) choices += (choices.empty() ? "" : ", ") + t.name;
        throw Refusal("on this CPU, IPUSIM_ISA must be one of " + choices);
    }
    threads = wanted;
    selected = &*table;
}

const Isa& isa() { return *selected.load()->isa; }

Step::Step(const std::string& name) {
    const auto found = step_numbers.find(name);
    if (found == step_numbers.end()) throw Refusal("there is no kernel for " + name);
    number_ = found->second;
}

StepFn Step::function() const { return selected.load()->steps[number_]; }

void share_out(Index count, Index grain, const std::function<void(const Claim&)>& worker) {
    if (count == 0) return;
    if (const Index useful = std::min<Index>(threads, ceil_div(count, grain)); useful > 1) {
        Job job{worker, count, grain, std::vector<Job::Share>(useful)};
        if (pool->try_run(job)) {
            if (job.failure) std::rethrow_exception(job.failure);
            return;
        }
    }
    worker([&count](Index& begin, Index& end) { return begin = 0, end = std::exchange(count, 0), end != 0; });
}

Index scratch(Use use, Index bytes) {
    struct alignas(64) Line {
        char bytes[64];
    };
    struct Buffer {
        std::unique_ptr<Line[]> lines;
        Index bytes = 0;
    };
    thread_local Buffer buffers[size_t(Use::Count)];
    Buffer& buffer = buffers[size_t(use)];
    if (buffer.bytes < bytes) {
        buffer = {};
        buffer.lines.reset(new Line[ceil_div(bytes, sizeof(Line))]);
        buffer.bytes = bytes;
    }
    return Index(buffer.lines.get());
}

}  // namespace ipusim
