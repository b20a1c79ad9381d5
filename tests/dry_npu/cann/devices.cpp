// The driver's and the runtime's answers about devices and versions.
#include <algorithm>
#include <cstring>
#include <unordered_set>

#include "dry.h"

namespace dry {
namespace {
constexpr int kCubeCores = 24, kVectorCores = 48;
thread_local int current_device = -1;

uint32_t installed_devices() { return atoi(getenv("DRY_NPU_DEVICES")); }
}  // namespace

extern "C" {
const char* aclrtGetSocName() {
  const std::string chip = getenv("DRY_NPU_CHIP");
  if (chip == "A2") return "Ascend910B1";
  if (chip == "A3") return "Ascend910_9391";
  return chip == "950" ? "Ascend950PR_9599" : getenv("DRY_NPU_CHIP");
}

int drvGetDevNum(uint32_t* count) { return *count = installed_devices(), 0; }

int aclrtGetDeviceCount(uint32_t* count) {
  const char* listed = getenv("ASCEND_RT_VISIBLE_DEVICES");
  const uint32_t visible = listed ? 1 + std::count(listed, listed + strlen(listed), ',') : -1;
  return *count = std::min(visible, installed_devices()), 0;
}

int aclrtSetDevice(int index) {
  uint32_t count;
  aclrtGetDeviceCount(&count);
  if (uint32_t(index) >= count) return fail(107001, "there is no device " + std::to_string(index));
  return current_device = index, 0;
}
int aclrtGetDevice(int* index) { return *index = current_device, current_device < 0 ? kNoContext : 0; }
int aclrtGetCurrentContext(intptr_t* context) { return *context = current_device + 1, 0; }
int aclrtSetCurrentContext(intptr_t context) { return current_device = context - 1, 0; }
int aclrtGetPrimaryCtxState(int index, uint32_t*, int* active) { return *active = index == current_device, 0; }
int aclrtGetLogicDevIdByUserDevId(int user, int* logical) { return *logical = user, 0; }

int aclGetDeviceCapability(uint32_t, int what, int64_t* value) {
  const int64_t cube_vector_and_l2[] = {kCubeCores, kVectorCores, 192 << 20};
  return *value = cube_vector_and_l2[std::clamp(what, 0, 2)], 0;
}
int aclrtGetDeviceResLimit(int, int vector, uint32_t* value) { return *value = vector ? kVectorCores : kCubeCores, 0; }
int aclrtGetDeviceInfo(uint32_t, int attribute, int64_t* value) {
  constexpr int kVectorCoreCount = 201, kMemorySize = 301;
  return *value = attribute == kMemorySize ? capacity() : attribute == kVectorCoreCount ? kVectorCores : kCubeCores, 0;
}
int aclGetCannAttribute(int, int* enabled) { return *enabled = 1, 0; }

// Under any other answer, torch_npu compiles operators just in time.
size_t aclGetCompileoptSize(int) { return sizeof "disable"; }
int aclGetCompileopt(int, char* value, size_t) { return strcpy(value, "disable"), 0; }
int aclsysGetCANNVersion(int, char* version) { return strcpy(version, "9.1.0"), 0; }
int aclsysGetVersionStr(const char* package, char* version) {
  return strcpy(version, strcmp(package, "driver") ? "9.1.0" : "25.5.1"), 0;
}

// torch_npu and a CUDA build of torch claim the same allocator settings, and the second one aborts.
// The first call sets torch's aside, and the second adds them back.
void dry_swap_allocator_keys(std::unordered_set<std::string>* keys) {
  static std::unordered_set<std::string> aside;
  aside.empty() ? keys->swap(aside) : keys->merge(aside);
}
}
}  // namespace dry
