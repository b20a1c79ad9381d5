// The binding's argument checks, for Python. A function that returns text gives null for success.
#include <dlfcn.h>

#include <map>

#include "declaration.h"
#include "entry.h"

using namespace ascend_sfa;

namespace {
// By library and name, since a copy with a planted fault has the name of its original.
std::map<std::pair<std::string, std::string>, Kernel> kernels;
std::string loading;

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
  return kernels[{loading, kernel.name}] = kernel, true;
}

extern "C" {
const char* read_declaration(const char* library, const char* name, const Declaration** declaration,
                             const Kernel** kernel, const char** schema) {
  return refusal_of([&] {
    loading = library;
    if (!dlopen(library, RTLD_NOW)) throw std::runtime_error(dlerror());
    *declaration = new Declaration(kernels.at({library, name}));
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
