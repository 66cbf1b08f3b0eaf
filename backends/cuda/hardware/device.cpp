#include "backends/cuda/device.h"

#include <cuda_runtime_api.h>

#include "backends/cuda/errors.h"

namespace tileq::cuda {
namespace {

template <class... Parts>
void check(cudaError_t status, const Parts&... action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next user of the runtime would inherit it.
  const std::string message = concat("CUDA cannot ", action..., ": ", cudaGetErrorString(status));
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory(message);
  throw SystemError(message);
}

std::string version_text(int version) { return concat(version / 1000, '.', version % 1000 / 10); }

int current_gpu() {
  int ordinal = 0;
  check(cudaGetDevice(&ordinal), "use a GPU");
  return ordinal;
}

// Makes a GPU the thread's current one for a while.
class UsingGpu {
 public:
  explicit UsingGpu(int ordinal) : ordinal_(ordinal) {
    if (ordinal_ != earlier_) check(cudaSetDevice(ordinal_), "use GPU ", ordinal_);
  }
  ~UsingGpu() {
    if (ordinal_ != earlier_) cudaSetDevice(earlier_);
  }
  UsingGpu(const UsingGpu&) = delete;
  UsingGpu& operator=(const UsingGpu&) = delete;

 private:
  int ordinal_;
  int earlier_ = current_gpu();
};

DeviceInfo choose_device(const GpuChoice& choice) {
  count_gpus();
  const int ordinal = choice.ordinal < 0 ? current_gpu() : choice.ordinal;
  cudaDeviceProp properties;
  check(cudaGetDeviceProperties(&properties, ordinal), "describe GPU ", ordinal);
  const std::string name =
      concat(properties.name, " (sm_", properties.major, properties.minor, ')');
  if (properties.major < 8) fail(name, " is too old: the kernels need sm_80 or later");
  // Code that was compiled for an earlier GPU would not wait for the launch before it.
  const UsingGpu own(ordinal);
  cudaFuncAttributes compiled;
  check(cudaFuncGetAttributes(&compiled, hardware::kernel_table().relay.entry), "load kernels on ",
        name);
  return {.name = name,
          .multiprocessors = std::min(properties.multiProcessorCount, choice.most_multiprocessors),
          .shared_bytes = std::min(static_cast<int>(properties.sharedMemPerBlockOptin),
                                   choice.most_shared_bytes),
          .page_bytes = 2 << 20,
          .reserved_bytes = 64 << 20,
          .ordinal = ordinal,
          .has_wgmma = properties.major == 9 && properties.minor == 0,
          .has_dependent_launch = compiled.ptxVersion >= 90};
}

class Gpu final : public Device {
 public:
  explicit Gpu(DeviceInfo info) : info_(std::move(info)) {
    const UsingGpu own(info_.ordinal);
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
    own_stream_.reset(stream, cudaStreamDestroy);
    stream_ = own_stream_;
  }

  const DeviceInfo& info() const override { return info_; }
  const KernelTable& kernels() const override { return kernels_; }
  void* stream() const override { return stream_.get(); }
  void use_stream(void* stream) override {
    stream_ = {own_stream_, static_cast<cudaStream_t>(stream)};
  }

  int64_t free_bytes() const override {
    const UsingGpu own(info_.ordinal);
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "measure the GPU's memory");
    return static_cast<int64_t>(free);
  }

  Allocation allocate(int64_t bytes) override {
    const UsingGpu own(info_.ordinal);
    void* start = nullptr;
    check(cudaMalloc(&start, bytes), "allocate ", bytes, " bytes on ", info_.name);
    return {static_cast<uint8_t*>(start), cudaFree};
  }
  Allocation allocate_on_host(int64_t bytes) override {
    const UsingGpu own(info_.ordinal);
    void* start = nullptr;
    check(cudaMallocHost(&start, bytes), "pin ", bytes, " bytes of host memory");
    return {static_cast<uint8_t*>(start), cudaFreeHost};
  }

  void clear(void* to, int64_t bytes) override {
    const UsingGpu own(info_.ordinal);
    check(cudaMemsetAsync(to, 0, bytes, stream_.get()), "clear memory");
  }
  // The runtime stages pageable memory before it returns.
  void upload(void* to, const void* from, int64_t bytes) override {
    const UsingGpu own(info_.ordinal);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, stream_.get()), "upload");
  }
  void download(void* to, const void* from, int64_t bytes) override {
    const UsingGpu own(info_.ordinal);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream_.get()), "download");
  }
  void copy(void* to, const void* from, int64_t bytes) override {
    const UsingGpu own(info_.ordinal);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream_.get()), "copy");
  }

 private:
  void wait_for_work() override {
    const UsingGpu own(info_.ordinal);
    check(cudaStreamSynchronize(stream_.get()), "finish its work");
  }

  void load_code(const KernelCode& code) override {
    const UsingGpu own(info_.ordinal);
    // Asking for its attributes is the documented way to load a kernel without launching it.
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, code.entry), "load the kernel '", code.name, "' on ",
          info_.name);
    check(cudaFuncSetAttribute(code.entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               info_.shared_bytes),
          "give the kernel '", code.name, "' its shared memory");
  }

  void launch_code(const KernelCode& code, const Launch& shape, ArgumentBytes arguments,
                   bool overlaps) override {
    const UsingGpu own(info_.ordinal);
    // It takes effect only after another kernel: a copy is always waited for.
    cudaLaunchAttribute dependent{};
    dependent.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    dependent.val.programmaticStreamSerializationAllowed = 1;
    const Grid& grid = shape.grid;
    const cudaLaunchConfig_t config{dim3(grid.x, grid.y, grid.z),
                                    dim3(shape.threads),
                                    static_cast<size_t>(shape.shared_bytes),
                                    stream_.get(),
                                    &dependent,
                                    overlaps ? 1U : 0U};
    void* only = const_cast<void*>(arguments.start);
    check(cudaLaunchKernelExC(&config, code.entry, &only), "launch the kernel '", code.name, '\'');
  }

  std::function<void()> capture(const std::function<void()>& launches) override {
    const UsingGpu own(info_.ordinal);
    check(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeRelaxed), "record a graph");
    std::exception_ptr thrown;
    try {
      launches();
    } catch (...) {
      thrown = std::current_exception();
    }
    cudaGraph_t graph = nullptr;
    const cudaError_t ended = cudaStreamEndCapture(stream_.get(), &graph);
    const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> owner(graph, cudaGraphDestroy);
    if (thrown) std::rethrow_exception(thrown);
    check(ended, "record a graph");
    cudaGraphExec_t ready = nullptr;
    check(cudaGraphInstantiateWithFlags(&ready, graph, 0), "prepare a graph");
    return [ordinal = info_.ordinal, stream = stream_,
            held = std::shared_ptr<CUgraphExec_st>(ready, cudaGraphExecDestroy)] {
      const UsingGpu replaying(ordinal);
      check(cudaGraphLaunch(held.get(), stream.get()), "replay a graph");
    };
  }

  DeviceInfo info_;
  KernelTable kernels_ = hardware::kernel_table();
  std::shared_ptr<CUstream_st> own_stream_;
  std::shared_ptr<CUstream_st> stream_;
};

}  // namespace

int count_gpus() {
  int driver = 0;
  check(cudaDriverGetVersion(&driver), "find the driver's version");
  if (driver == 0) fail("there is no NVIDIA driver on this machine");
  if (driver / 1000 < CUDART_VERSION / 1000) {
    fail("the NVIDIA driver supports CUDA ", version_text(driver),
         ", but this tileq was built with ", version_text(CUDART_VERSION));
  }
  int count = 0;
  check(cudaGetDeviceCount(&count), "find a GPU");
  return count;
}

std::shared_ptr<Device> open_gpu(const GpuChoice& choice) {
  return std::make_shared<Gpu>(choose_device(choice));
}

}  // namespace tileq::cuda
