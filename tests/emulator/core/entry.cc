// What ../native.py calls.
#include <optional>

#include "operation.h"
#include "scheduler.h"

struct Array {
  const char* name;
  u8 *data, *undefined;
  u64 size, writable, takes_undefined, bytes_read, bytes_written;
};

struct Metering {
  const Weights* weights;
  Accesses* accesses;
  u64 sample;
  const Round* rounds;  // They last until this thread's next launch.
  u64 round_count;
};

extern "C" {

// Each handler's name, and each operation's with the number of its operands.
const char* known_names() {
  static std::string names;
  names.clear();
  for (auto& [name, handler] : handlers()) names += name + " -1\n";
  for (auto& [name, operation] : operations()) names += name + " " + str(operation.operands) + "\n";
  return names.c_str();
}

// `words` is what _encoded in ../program.py gives.
Program* load_program(const s64* words) {
  std::vector<std::pair<Handler, const Operation*>> known;
  for (auto& [name, handler] : handlers()) known.emplace_back(handler, nullptr);
  for (auto& [name, operation] : operations()) known.emplace_back(handlers()["compute"], &operation);
  auto read = [&](auto& list) { list.assign(words + 1, words + 1 + *words), words += 1 + *words; };
  auto program = new Program;
  read(program->wide);
  for (s64 count = *words++; count--; words += 2) program->constants.emplace_back(words[0], words[1]);
  program->code.resize(*words++);
  int pc = 0;
  for (Instruction& ins : program->code) {
    std::tie(ins.run, ins.operation) = known[*words++];
    read(ins.out), read(ins.in), read(ins.offsets);
    ins.pc = pc++;
    program->waits_for_grid |= ins.run == handlers()["wait_for_grid"];
    for (int* field : {&ins.guard, &ins.negated, &ins.collective, &ins.watched, &ins.renames, &ins.space,
                       &ins.size, &ins.is_signed, &ins.acquire, &ins.release, &ins.scope, &ins.mode,
                       &ins.count, &ins.transposed, &ins.target})
      *field = *words++;
  }
  return program;
}

void free_program(Program* program) { delete program; }

// Returns null, or a fault's kind and then, from the next line, its text. `metering` may be null.
const char* run_program(const Program* program, const Settings* settings, Array* arrays, int count,
                        u64* executed, Metering* metering) {
  thread_local std::string message;
  thread_local std::optional<Meter> meter;
  if (metering) meter.emplace(*program, metering->weights, metering->accesses);
  Launch launch{*program, *settings, executed};
  for (Array* array = arrays; array < arrays + count; array++) {
    launch.arrays.push_back(
        {array->name, array->data, array->undefined, 0, array->size, false, bool(array->takes_undefined)});
    if (array->writable) launch.arrays.back().keep_history();
    launch.arrays.back().checks_order = !(metering && metering->sample);
  }
  try {
    Scheduler(launch, metering ? &*meter : nullptr, metering ? metering->sample : 0).run();
  } catch (const Fault& fault) {
    return (message = fault.kind + "\n" + fault.text).c_str();
  }
  if (metering) metering->rounds = meter->rounds.data(), metering->round_count = meter->rounds.size();
  for (int k = 0; k < count; k++)
    arrays[k].bytes_read = launch.arrays[k].bytes_read,
    arrays[k].bytes_written = launch.arrays[k].bytes_written;
  return nullptr;
}
}
