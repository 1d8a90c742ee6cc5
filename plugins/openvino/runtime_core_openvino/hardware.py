"""OpenVINO's devices, and all that differs between a CPU, a GPU and an NPU."""

import logging
from typing import Any

from runtime_core.backend import Device, DeviceKind, DeviceOptions, available_memory, host_device
from runtime_core.errors import OptionError
from runtime_core.graph import Graph
from runtime_core_openvino import kernel_caches
from runtime_core_openvino.precision import overflows_float16, tolerates_bfloat16
from runtime_core_openvino.vendor import ov

log = logging.getLogger("runtime_core.openvino")

_INTEL = "vendor=0x8086"  # OpenVINO lists other vendors' GPUs too, but its kernels are not made for them
_IDENTITY = ("FULL_DEVICE_NAME", "DEVICE_ARCHITECTURE", "OPTIMIZATION_CAPABILITIES")
_DRIVERS = ("GPU_DRIVER_VERSION", "NPU_DRIVER_VERSION", "NPU_COMPILER_VERSION")


def find_devices() -> list[Device]:
    core = ov.Core()
    devices = [host_device(priority=10)]
    for name in core.available_devices:
        if describe := {"GPU": _gpu, "NPU": _npu}.get(name.partition(".")[0]):
            try:
                devices.append(describe(core, name))
            except RuntimeError as error:
                log.warning("openvino:%s is left out, since its driver does not answer: %.200s", name, error)
    return devices


class Hardware:
    """An opened OpenVINO device and its configuration.

    Every precision is stated, since OpenVINO's defaults differ by device and round KV to 8 or even 4 bits.
    """

    def __init__(self, device: Device, options: DeviceOptions) -> None:
        self.device = device
        self.name = device.id
        self.threads = options.threads
        self.family = self.name.partition(".")[0]
        shapes = {"CPU": ["dynamic", "static"], "GPU": ["dynamic"], "NPU": ["static"]}[self.family]
        self.static = options.choose("shapes", shapes) == "static"
        self.kv_type = options.choose("kv_type", ["f16", "f32"] if self.family == "CPU" else ["f16"])
        self._precision = options.choose("precision", ["auto", "f16", "f32"]) if self.family == "GPU" else None
        self._kv_follows_precision = not options.is_set("kv_type")
        if self._precision == "f32" and self._kv_follows_precision:
            self.kv_type = "f32"
        self.block_size = 16 if self.family == "GPU" else 32  # the only sizes that paged attention takes
        self.config: dict[str, Any] = {"INFERENCE_PRECISION_HINT": "f32" if self.family == "CPU" else "f16"}
        if self.family == "NPU":  # a mean of squares overflows 16 bits
            wider = "compute-layers-with-higher-precision=Sqrt,Power,ReduceMean,Add_RMSNorm"
            self.config["NPU_COMPILATION_MODE_PARAMS"] = wider
        else:
            self.config |= {
                "KV_CACHE_PRECISION": self.kv_type,
                "DYNAMIC_QUANTIZATION_GROUP_SIZE": 32 * (options.choose("activations", ["int8", "f32"]) == "int8"),
                "INFERENCE_NUM_THREADS" if self.family == "CPU" else "COMPILATION_NUM_THREADS": options.threads,
                "NUM_STREAMS": 1,
                "ENABLE_CPU_PINNING": False,  # two processes would pin themselves to the same cores
            }
        if self.family == "CPU":
            self.config["CPU_RUNTIME_CACHE_CAPACITY"] = kernel_caches.KEPT_KERNELS
            kernel_caches.turn_off_process_wide_cache()
        self.core = ov.Core()
        self._wants_bfloat16 = self.family == "CPU" and options.choose("cpu_precision", ["f32", "bf16"]) == "bf16"
        if self._wants_bfloat16:
            self._check_bfloat16()

    def takes_bfloat16(self, graph: Graph) -> bool:
        """Whether the CPU keeps this model's values in bfloat16 between its products, as OpenVINO does by default."""
        if self._wants_bfloat16 and not tolerates_bfloat16(graph):
            cause = "cpu_precision=bf16 needs quantised weights, and no experts, recurrent layers or export"
            raise OptionError(cause, remedy="leave it out")
        return self._wants_bfloat16

    def config_for(self, graph: Graph) -> dict[str, Any]:
        """The configuration for one model. A GPU takes float32 if the user asks, or if the model needs its range.

        ACTIVATIONS_SCALE_FACTOR would be faster, but only a model's activations could tell which factor is enough.
        """
        if self.takes_bfloat16(graph):
            return self.config | {"INFERENCE_PRECISION_HINT": "bf16"}
        if not (self._precision == "f32" or (self._precision == "auto" and overflows_float16(graph))):
            return self.config
        kv_type = "f32" if self._kv_follows_precision else self.kv_type
        log.info("openvino:%s computes this model in f32, with KV in %s", self.name, kv_type)
        return self.config | {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": kv_type}

    def identity(self, config: dict[str, Any]) -> list[object]:
        """What a compiled model depends on, besides its graph. Threads are given again when it is imported."""
        known = self.core.get_property(self.name, "SUPPORTED_PROPERTIES")
        facts = [str(self.core.get_property(self.name, name)) for name in (*_IDENTITY, *_DRIVERS) if name in known]
        settings = [entry for entry in config.items() if not entry[0].endswith("NUM_THREADS")]
        return [ov.get_version(), self.kv_type, *facts, *settings]

    def free_gpu_bytes(self) -> int:
        return _free_gpu_bytes(self.core, self.name)

    def _check_bfloat16(self) -> None:
        if "BF16" not in self.core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            raise OptionError("cpu_precision is bf16, which this CPU lacks", remedy="leave it out")
        if self.static or self.kv_type != "f16" or not self.config["DYNAMIC_QUANTIZATION_GROUP_SIZE"]:
            cause = "cpu_precision=bf16 needs the defaults of activations, kv_type and shapes"
            raise OptionError(cause, remedy="leave it out, or those")


def _gpu(core: Any, name: str) -> Device:
    return Device(
        id=name,
        name=core.get_property(name, "FULL_DEVICE_NAME"),
        kind=DeviceKind.DISCRETE if _is_discrete(core, name) else DeviceKind.INTEGRATED,
        total_bytes=int(core.get_property(name, "GPU_DEVICE_TOTAL_MEM_SIZE")),
        free_bytes=_free_gpu_bytes(core, name),
        largest_allocation=int(core.get_property(name, "GPU_DEVICE_MAX_ALLOC_MEM_SIZE")),
        automatic=_INTEL in core.get_property(name, "DEVICE_ARCHITECTURE"),
    )


def _npu(core: Any, name: str) -> Device:
    total, taken = (int(core.get_property(name, f"NPU_DEVICE_{kind}_MEM_SIZE")) for kind in ("TOTAL", "ALLOC"))
    return Device(
        id=name,
        name=core.get_property(name, "FULL_DEVICE_NAME"),
        kind=DeviceKind.INTEGRATED,
        total_bytes=total,
        free_bytes=min(total - taken, available_memory()),
        automatic=False,
    )


def _is_discrete(core: Any, name: str) -> bool:
    return bool(core.get_property(name, "DEVICE_TYPE") == ov.properties.device.Type.DISCRETE)


def _free_gpu_bytes(core: Any, name: str) -> int:
    """OpenVINO knows only what it has allocated itself, so other programs' use of a discrete card is not seen."""
    taken = core.get_property(name, "GPU_MEMORY_STATISTICS")
    free = (
        int(core.get_property(name, "GPU_DEVICE_TOTAL_MEM_SIZE")) - taken.get("cl_mem", 0) - taken.get("usm_device", 0)
    )
    return max(0, int(free if _is_discrete(core, name) else min(free - taken.get("usm_host", 0), available_memory())))
