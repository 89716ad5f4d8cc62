// What the CUDA runtime knows about this machine. Versions are 1000 * major + 10 * minor.
#pragma once

#include <string>

namespace lsops::cuda {

int runtime_version();

// The newest CUDA version that the driver supports, or 0 without a driver.
int driver_version();

// The runtime's own reason why no GPU can be used, or "" if one can. It creates no context.
std::string device_problem();

}  // namespace lsops::cuda
