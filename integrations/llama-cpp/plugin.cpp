// What ggml sees: a registry with one accelerator device, and that device's backends.
#include <dlfcn.h>
#include <ggml-backend-impl.h>
#include <ggml-impl.h>

#include <cstdlib>
#include <new>
#include <string_view>

#include "products.h"
#include "weights.h"

namespace tileq::plugin {
namespace {

constexpr const char* kName = "tileq";

ggml_backend_dev_t cpu_device() { return ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU); }

Products& products_of(ggml_backend_t backend) { return *static_cast<Products*>(backend->context); }

void set_threads(ggml_backend_t backend, int count) {
  products_of(backend).threads().set_count(count);
}

constexpr ggml_backend_i kBackend{.get_name = [](ggml_backend_t) { return kName; },
                                  .free =
                                      [](ggml_backend_t backend) {
                                        delete &products_of(backend);
                                        delete backend;
                                      },
                                  .graph_compute =
                                      [](ggml_backend_t backend, ggml_cgraph* graph) {
                                        try {
                                          return products_of(backend).compute(*graph);
                                        } catch (const std::bad_alloc&) {
                                          return GGML_STATUS_ALLOC_FAILED;
                                        }
                                      }};

// llama.cpp puts weights in the buffer type of the registered device, and activations in that of
// the backend's. So backends have a twin of the device, which shares the CPU's memory.
ggml_backend_t start_backend(ggml_backend_dev_t device, const char* /*parameters*/) {
  static ggml_guid guid{0x5b, 0x1e, 0x9c, 0x47, 0xd2, 0x6a, 0x4f, 0x83,
                        0xa0, 0x3d, 0x71, 0xe8, 0x2c, 0xb5, 0x96, 0x0f};
  static ggml_backend_device twin = [&] {
    ggml_backend_device copy = *device;
    copy.iface.get_buffer_type = [](ggml_backend_dev_t) { return ggml_backend_cpu_buffer_type(); };
    return copy;
  }();
  return new ggml_backend{
      .guid = &guid, .iface = kBackend, .device = &twin, .context = new Products};
}

constexpr ggml_backend_device_i kDevice{
    .get_name = [](ggml_backend_dev_t) { return kName; },
    .get_description = [](ggml_backend_dev_t) { return "CPU kernels, used without --device"; },
    // Its memory is the CPU's, and must not be counted twice.
    .get_memory = [](ggml_backend_dev_t, size_t* free, size_t* total) { *free = *total = 0; },
    .get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_ACCEL; },
    .get_props =
        [](ggml_backend_dev_t device, ggml_backend_dev_props* props) {
          ggml_backend_dev_get_props(cpu_device(), props);
          props->name = kName;
          props->description = ggml_backend_dev_description(device);
          props->type = ggml_backend_dev_type(device);
          ggml_backend_dev_memory(device, &props->memory_free, &props->memory_total);
          props->caps.buffer_from_host_ptr = false;
        },
    .init_backend = start_backend,
    .get_buffer_type = panels_buffer_type,
    .supports_op = [](ggml_backend_dev_t, const ggml_tensor* node) { return supports(*node); },
    .supports_buft =
        [](ggml_backend_dev_t, ggml_backend_buffer_type_t type) {
          return is_panels(type) || ggml_backend_buft_is_host(type);
        }};

// A GPU multiplies long prompts even by weights that stay on the CPU, but it cannot read panels.
bool stands_aside() {
  const char* wish = std::getenv("TILEQ_BESIDE_GPU");
  if (wish != nullptr && std::string_view(wish) == "1") return false;
  for (const auto type : {GGML_BACKEND_DEVICE_TYPE_GPU, GGML_BACKEND_DEVICE_TYPE_IGPU}) {
    if (ggml_backend_dev_t gpu = ggml_backend_dev_by_type(type)) {
      GGML_LOG_WARN("tileq: standing aside for %s. TILEQ_BESIDE_GPU=1 overrides that\n",
                    ggml_backend_dev_name(gpu));
      return true;
    }
  }
  return false;
}

ggml_backend_reg_t load() {
  // ggml checks the interface's version itself, but its structs and the numbers of its ops also
  // change between releases that share one.
  if (std::string_view(ggml_version()) != TILEQ_GGML_RELEASE) {
    GGML_LOG_ERROR(
        "tileq: this plug-in is for ggml %s, but the program has ggml %s. Build it against the "
        "program's source\n",
        TILEQ_GGML_RELEASE, ggml_version());
    return nullptr;
  }
  if (std::string_view(ggml_op_name(GGML_OP_MUL_MAT_ID)) != "MUL_MAT_ID" ||
      std::string_view(ggml_op_name(GGML_OP_TRANSPOSE)) != "TRANSPOSE") {
    GGML_LOG_ERROR(
        "tileq: the program's ggml has other ops. Build this plug-in against its source\n");
    return nullptr;
  }
  if (cpu_device() == nullptr) {
    GGML_LOG_ERROR("tileq: ggml's CPU backend must be loaded before this plug-in\n");
    return nullptr;
  }
  static const size_t kDevices = stands_aside() ? 0 : 1;
  static ggml_backend_reg registry{
      .api_version = GGML_BACKEND_API_VERSION,
      .iface = {.get_name = [](ggml_backend_reg_t) { return kName; },
                .get_device_count = [](ggml_backend_reg_t) { return kDevices; },
                .get_device =
                    [](ggml_backend_reg_t self, size_t) {
                      static ggml_backend_device device{.iface = kDevice, .reg = self};
                      return &device;
                    },
                .get_proc_address =
                    [](ggml_backend_reg_t, const char* name) {
                      return std::string_view(name) == "ggml_backend_set_n_threads"
                                 ? reinterpret_cast<void*>(set_threads)
                                 : nullptr;
                    }}};
  if (kDevices > 0) watch_thread_pools(ggml_backend_dev_backend_reg(cpu_device()));
  return &registry;
}

}  // namespace
}  // namespace tileq::plugin

// A program may load its backends more than once.
extern "C" __attribute__((visibility("default"))) ggml_backend_reg_t ggml_backend_init() {
  static ggml_backend_reg* const kRegistry = tileq::plugin::load();
  return kRegistry;
}

// Most programs of a llama.cpp that has its backends linked in never read GGML_BACKEND_PATH. So the
// plug-in also registers itself, in any program that has ggml, which lets LD_PRELOAD load it.
__attribute__((constructor)) static void register_itself() {
  if (dlsym(RTLD_DEFAULT, "ggml_backend_register") == nullptr) return;
  // llama.cpp loads the others only if there is none yet.
  if (ggml_backend_reg_count() == 0) ggml_backend_load_all();
  ggml_backend_register(ggml_backend_init());
}
