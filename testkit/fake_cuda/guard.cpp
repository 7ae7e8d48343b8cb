// Preloaded into a torch that was built without CUDA, so that fake tensors on "cuda" can go through autograd.
#include <c10/core/impl/FakeGuardImpl.h>

// Autograd switches to each tensor's device, and needs something to switch.
using CudaGuard = c10::impl::FakeGuardImpl<c10::DeviceType::CUDA>;
C10_REGISTER_GUARD_IMPL(CUDA, CudaGuard)

// For an accelerator it would also ask the driver for streams.
namespace at::accelerator {
bool isAccelerator(c10::DeviceType) {
  return false;
}
}  // namespace at::accelerator
