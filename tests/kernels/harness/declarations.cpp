// The binding's argument checks, for Python. A function that returns text gives null for success.
#include <map>

#include "declaration.h"
#include "entry.h"

using namespace ascend_sfa;

namespace {
std::map<std::string, Kernel> latest_kernels;

template <typename Action>
const char* refusal_of(Action action) {
  static std::string message;
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}
}  // namespace

bool ascend_sfa::register_kernel(const Kernel& kernel) {
  return latest_kernels[kernel.name] = kernel, true;
}

extern "C" {
// Of the library that was loaded last, since a copy with a planted fault has the same name.
const char* read_declaration(const char* name, const Declaration** declaration,
                             const Kernel** kernel, const char** schema) {
  return refusal_of([&] {
    *declaration = new Declaration(latest_kernels.at(name));
    *kernel = &(*declaration)->kernel;
    *schema = (*declaration)->schema.c_str();
  });
}

int32_t dtype_number(const char* name) {
  for (const Dtype& dtype : kDtypes) {
    if (std::strcmp(dtype.name, name) == 0) return dtype.number;
  }
  return INT32_MAX;
}

const char* prepare_launch(const Declaration* declaration, const Argument* arguments,
                           uint32_t cores, Launch* launch) {
  return refusal_of([&] { *launch = declaration->prepare(arguments, cores); });
}
}
