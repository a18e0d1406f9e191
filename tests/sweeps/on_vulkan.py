"""false_alarms.py on torchvulkan's device. It takes the same options, such as `alarms --parts opinfo`."""

import sys

import false_alarms
import torchvulkan  # noqa: F401 - at the top, so that each worker imports it too

if __name__ == "__main__":
    sys.argv += ["--device", "vulkan"]
    sys.exit(false_alarms.main())
