// Host implementations of the calls that the CUDA back end makes to the driver, NVRTC, cuBLASLt, cuDNN and NCCL.
// Every command runs when it is issued. The numeric constants are those of NVIDIA's headers.

#include <dlfcn.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#define API extern "C" int
#define NO_OP(name) API name() { return 0; }
#define RETURN_VALUE(name, type, value) API name(type *result) { return *result = value, 0; }

// Returns a distinct handle for an object that has no state.
static void *create_handle() { return new char; }

// An array of f32 or bf16 values.
struct Array {
    void *data;
    bool is_bf16;

    float get(size_t index) const {
        if (!is_bf16) return ((float *)data)[index];
        uint32_t bits = (uint32_t)((uint16_t *)data)[index] << 16;
        float value;
        return memcpy(&value, &bits, 4), value;
    }

    void set(size_t index, float value) const {
        uint32_t bits;
        memcpy(&bits, &value, 4);
        if (!is_bf16) ((float *)data)[index] = value;
        else ((uint16_t *)data)[index] = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
};

// The attributes of a cuBLASLt or cuDNN object, by name. An attribute that was never set is zero.
struct Descriptor {
    int type = 0;
    std::map<int, std::vector<int64_t>> attributes = {};

    int set(int name, const void *values, size_t bytes) {
        attributes[name].assign((bytes + 7) / 8, 0);
        return memcpy(attributes[name].data(), values, bytes), 0;
    }

    int64_t get(int name, size_t index = 0) const { return attributes.count(name) ? attributes.at(name).at(index) : 0; }
    const Descriptor &child(int name, size_t index = 0) const { return *(Descriptor *)get(name, index); }
};

// ---- Driver: the device, its memory, streams and graphs ----

using Graph = std::vector<std::function<void()>>;
static thread_local Graph *captured_graph;
static std::mutex execution_mutex, allocation_mutex;
static std::map<char *, size_t> allocation_bytes;
static const char *running_command;
static const size_t PAGE_BYTES = getpagesize();

static int issue(const char *name, std::function<void()> command) {
    auto execute = [=] {
        std::lock_guard lock(execution_mutex);
        running_command = name;
        command();
        running_command = nullptr;
    };
    return captured_graph ? captured_graph->push_back(execute) : execute(), 0;
}

static void report_fault(int number) {
    if (running_command) dprintf(2, "%s in `%s` on the simulated GPU\n", strsignal(number), running_command);
    signal(number, SIG_DFL);
}

API cuInit() { return signal(SIGSEGV, report_fault), signal(SIGILL, report_fault), signal(SIGTRAP, report_fault), 0; }
RETURN_VALUE(cuDriverGetVersion, int, 13000)
extern "C" size_t cublasLtGetVersion() { return 130000; }
extern "C" size_t cudnnGetVersion() { return 91300; }
extern "C" size_t cudnnGetCudartVersion() { return 13000; }
RETURN_VALUE(cuDeviceGetCount, int, 1)
RETURN_VALUE(cuDeviceGet, int, 0)
RETURN_VALUE(cuDevicePrimaryCtxRetain, void *, create_handle())
RETURN_VALUE(cuStreamCreate, void *, create_handle())
RETURN_VALUE(cuEventCreate, void *, create_handle())
NO_OP(cuCtxSetCurrent) NO_OP(cuStreamSynchronize) NO_OP(cuEventRecord) NO_OP(cuStreamWaitEvent)
API cuGetErrorString(int, const char **text) { return *text = "error on the simulated GPU", 0; }
API cuDeviceGetName(char *name) { return strcpy(name, "simulated GPU"), 0; }
// Compute capability 9.0: attribute 75 is the major version.
API cuDeviceGetAttribute(int *value, int attribute) { return *value = attribute == 75 ? 9 : 0, 0; }
API cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) { return *free_bytes = *total_bytes = 8ull << 30, 0; }
API cuMemHostAlloc(void **address, size_t bytes) { return *address = malloc(bytes), 0; }

static size_t round_up_to_page(size_t bytes) { return (bytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES; }

// An allocation starts as NaNs, and ends exactly at an inaccessible page. Another such page precedes its first page.
API cuMemAlloc_v2(char **address, size_t bytes) {
    constexpr int OUT_OF_MEMORY = 2;
    if (bytes > 8ull << 30) return OUT_OF_MEMORY;
    size_t mapped_bytes = round_up_to_page(bytes);
    void *mapping = mmap(nullptr, mapped_bytes + 2 * PAGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *start = (char *)mapping + PAGE_BYTES;
    if (mapping == MAP_FAILED || mprotect(start, mapped_bytes, PROT_READ | PROT_WRITE)) return OUT_OF_MEMORY;
    memset(start, 0xff, mapped_bytes);
    std::lock_guard lock(allocation_mutex);
    return allocation_bytes[*address = start + mapped_bytes - bytes] = bytes, 0;
}

API cuMemFree_v2(char *address) {
    std::lock_guard lock(allocation_mutex);
    size_t bytes = allocation_bytes.extract(address).mapped(), mapped_bytes = round_up_to_page(bytes);
    return munmap(address + bytes - mapped_bytes - PAGE_BYTES, mapped_bytes + 2 * PAGE_BYTES);
}

API cuMemcpyAsync(void *target, const void *source, size_t bytes) {
    return issue("cuMemcpyAsync", [=] { memcpy(target, source, bytes); });
}

API cuStreamBeginCapture_v2() { return captured_graph = new Graph, 0; }
API cuStreamEndCapture(void *, Graph **graph) { return *graph = captured_graph, captured_graph = nullptr, 0; }
API cuGraphInstantiateWithFlags(Graph **executable, Graph *graph) { return *executable = new Graph(*graph), 0; }
API cuGraphDestroy(Graph *graph) { return delete graph, 0; }
API cuGraphExecDestroy(Graph *graph) { return delete graph, 0; }
API cuGraphLaunch(Graph *graph) {
    for (auto &command : *graph) command();
    return 0;
}

// ---- NVRTC and kernel launches. A program is the path of a source file, and its "cubin" the path of a library. ----

API nvrtcVersion(int *major, int *minor) { return *major = 13, *minor = 0; }
RETURN_VALUE(nvrtcGetNumSupportedArchs, int, 1)
RETURN_VALUE(nvrtcGetSupportedArchs, int, 90)

API nvrtcCreateProgram(std::string **program, const char *source) {
    static std::atomic<int> program_count;
    *program = new std::string(BUILD_DIRECTORY "/" + std::to_string(getpid()) + "-" + std::to_string(program_count++));
    return std::ofstream(**program) << source, 0;
}

API nvrtcCompileProgram(std::string *program, int option_count, const char **options) {
    constexpr int COMPILATION_ERROR = 6;
    std::string command = "'" SHIM_DIRECTORY "/compile' '" + *program + "'";
    for (int index = 0; index < option_count; index++)
        if (!strncmp(options[index], "-D", 2)) command = command + " " + options[index];
    *program += ".so";
    return system(command.c_str()) ? COMPILATION_ERROR : 0;
}

API nvrtcGetCUBINSize(std::string *program, size_t *bytes) { return *bytes = program->size() + 1, 0; }
API nvrtcGetCUBIN(std::string *program, char *cubin) { return strcpy(cubin, program->c_str()), 0; }
API nvrtcGetProgramLogSize(std::string *, size_t *bytes) { return *bytes = 1, 0; }
API nvrtcGetProgramLog(std::string *, char *log) { return *log = 0; }
API nvrtcDestroyProgram(std::string **program) { return delete *program, 0; }

struct Grid { unsigned x, y, z; };
struct Kernel {
    std::string name;
    void (*launch)(Grid grid, unsigned block_size, const char *arguments, size_t argument_bytes);
};

constexpr int NOT_FOUND = 500;

API cuModuleLoadData(void **module, const char *path) { return (*module = dlopen(path, RTLD_NOW)) ? 0 : NOT_FOUND; }

API cuModuleGetFunction(Kernel **kernel, void *module, const char *name) {
    *kernel = new Kernel{name, (decltype(Kernel::launch))dlsym(module, (std::string("launch_") + name).c_str())};
    std::ofstream(BUILD_DIRECTORY "/launched", std::ios::app) << name << "\n";
    return (*kernel)->launch ? 0 : NOT_FOUND;
}

// `extra` is {CU_LAUNCH_PARAM_BUFFER_POINTER, buffer, CU_LAUNCH_PARAM_BUFFER_SIZE, &size, CU_LAUNCH_PARAM_END}.
API cuLaunchKernel(Kernel *kernel, unsigned x, unsigned y, unsigned z, unsigned block_size, unsigned, unsigned, unsigned,
                   void *, void **, char **extra) {
    std::vector<char> arguments(extra[1], extra[1] + *(size_t *)extra[3]);
    return issue(kernel->name.c_str(), [=] { kernel->launch({x, y, z}, block_size, arguments.data(), arguments.size()); });
}

// ---- cuBLASLt. Matrices are column-major. ----

enum { LAYOUT_TYPE = 0, LAYOUT_ROWS = 2, LAYOUT_COLUMNS, LAYOUT_LEADING_DIMENSION, LAYOUT_BATCH_COUNT, LAYOUT_BATCH_STRIDE };
enum { MATMUL_TRANSPOSE_A = 3, MATMUL_TRANSPOSE_B, MATMUL_EPILOGUE = 7, MATMUL_BIAS };
enum { EPILOGUE_RELU = 2, EPILOGUE_BIAS = 4, CUDA_R_16BF = 14, CUBLAS_INVALID_VALUE = 7, CUBLAS_NOT_SUPPORTED = 15 };

#define CUBLAS_DESCRIPTOR(name)                                                                                        \
    API name##SetAttribute(Descriptor *self, int key, void *value, size_t bytes) { return self->set(key, value, bytes); } \
    API name##Destroy(Descriptor *self) { return delete self, 0; }
CUBLAS_DESCRIPTOR(cublasLtMatrixLayout) CUBLAS_DESCRIPTOR(cublasLtMatmulDesc) CUBLAS_DESCRIPTOR(cublasLtMatmulPreference)
RETURN_VALUE(cublasLtCreate, void *, create_handle())
RETURN_VALUE(cublasLtMatmulDescCreate, Descriptor *, new Descriptor)
RETURN_VALUE(cublasLtMatmulPreferenceCreate, Descriptor *, new Descriptor)

API cublasLtMatrixLayoutCreate(Descriptor **layout, int type, int64_t rows, int64_t columns, int64_t leading_dimension) {
    *layout = new Descriptor{0, {{LAYOUT_TYPE, {type}}, {LAYOUT_ROWS, {rows}}, {LAYOUT_COLUMNS, {columns}},
                                 {LAYOUT_LEADING_DIMENSION, {leading_dimension}}, {LAYOUT_BATCH_COUNT, {1}}}};
    return rows > 0 && columns > 0 && leading_dimension >= rows ? 0 : CUBLAS_INVALID_VALUE;
}

// A batch of matrices, after any transposition.
struct Matrices {
    Array values;
    int64_t count, rows, columns, batch_stride, row_stride = 1, column_stride;

    Matrices(void *data, const Descriptor *layout, bool is_transposed = false)
        : values{data, layout->get(LAYOUT_TYPE) == CUDA_R_16BF}, count(layout->get(LAYOUT_BATCH_COUNT)),
          rows(layout->get(LAYOUT_ROWS)), columns(layout->get(LAYOUT_COLUMNS)),
          batch_stride(layout->get(LAYOUT_BATCH_STRIDE)), column_stride(layout->get(LAYOUT_LEADING_DIMENSION)) {
        if (is_transposed) std::swap(rows, columns), std::swap(row_stride, column_stride);
    }

    size_t offset(int64_t batch, int64_t row, int64_t column) const {
        return batch * batch_stride + row * row_stride + column * column_stride;
    }
    float get(int64_t batch, int64_t row, int64_t column) const { return values.get(offset(batch, row, column)); }
};

// The result is one zeroed `cublasLtMatmulHeuristicResult_t`, which needs no workspace.
API cublasLtMatmulAlgoGetHeuristic(void *, Descriptor *, Descriptor *a, Descriptor *b, Descriptor *, Descriptor *d, void *,
                                   int, void *result, int *result_count) {
    int64_t type = a->get(LAYOUT_TYPE);
    if (type != b->get(LAYOUT_TYPE) || (type != CUDA_R_16BF && type != d->get(LAYOUT_TYPE))) return CUBLAS_NOT_SUPPORTED;
    return memset(result, 0, 96), *result_count = 1, 0;
}

API cublasLtMatmul(void *, Descriptor *matmul, float *alpha, void *a_data, Descriptor *a_layout, void *b_data,
                   Descriptor *b_layout, float *beta, void *c_data, Descriptor *c_layout, void *d_data, Descriptor *d_layout) {
    Matrices a(a_data, a_layout, matmul->get(MATMUL_TRANSPOSE_A)), b(b_data, b_layout, matmul->get(MATMUL_TRANSPOSE_B));
    Matrices c(c_data, c_layout), d(d_data, d_layout);
    if (a.columns != b.rows || a.rows != d.rows || b.columns != d.columns || a.count != d.count || b.count != d.count)
        return CUBLAS_INVALID_VALUE;
    Array bias{(void *)matmul->get(MATMUL_BIAS), d.values.is_bf16};
    return issue("cublasLtMatmul", [=, alpha = *alpha, beta = *beta, epilogue = matmul->get(MATMUL_EPILOGUE)] {
        for (int64_t batch = 0; batch < d.count; batch++)
            for (int64_t column = 0; column < d.columns; column++)
                for (int64_t row = 0; row < d.rows; row++) {
                    double sum = 0;
                    for (int64_t k = 0; k < a.columns; k++) sum += a.get(batch, row, k) * b.get(batch, k, column);
                    sum = alpha * sum + (beta ? beta * c.get(batch, row, column) : 0) + (epilogue & EPILOGUE_BIAS ? bias.get(row) : 0);
                    d.values.set(d.offset(batch, row, column), epilogue & EPILOGUE_RELU && sum < 0 ? 0 : sum);
                }
    });
}

// ---- cuDNN: a graph of one convolution and then pointwise operations, on dense NHWC tensors. It has one engine. ----

enum { CONV_FORWARD = 10, CONV_BACKWARD_FILTER, CONV_BACKWARD_DATA, CUDNN_DATA_BFLOAT16 = 9, POINTWISE_ADD = 0 };
enum {
    POINTWISE_MODE = 0, CONV_DILATIONS = 102, CONV_STRIDES, CONV_PRE_PADDINGS = 105, HEURISTIC_GRAPH = 201, HEURISTIC_RESULTS,
    CONFIG_ENGINE = 300, PLAN_CONFIG = 401, PLAN_WORKSPACE_SIZE, OPERATION_POINTWISE = 750, OPERATION_POINTWISE_B = 752,
    OPERATION_POINTWISE_Y, GRAPH_OPERATIONS = 801, TENSOR_TYPE = 901, TENSOR_DIMENSIONS, TENSOR_STRIDES, TENSOR_ID = 906,
    PACK_IDS = 1000, PACK_POINTERS,
};

// For each convolution pass, the attribute names of its geometry and its tensors.
static const std::map<int, std::array<int, 4>> CONV_X_W_Y_NAMES = {
    {CONV_FORWARD, {702, 704, 703, 705}}, {CONV_BACKWARD_DATA, {708, 710, 709, 711}}, {CONV_BACKWARD_FILTER, {714, 716, 715, 717}}};

RETURN_VALUE(cudnnCreate, void *, create_handle())
NO_OP(cudnnSetStream) NO_OP(cudnnBackendFinalize)
API cudnnBackendCreateDescriptor(int type, Descriptor **descriptor) { return *descriptor = new Descriptor{type}, 0; }
API cudnnBackendDestroyDescriptor(Descriptor *descriptor) { return delete descriptor, 0; }

API cudnnBackendSetAttribute(Descriptor *descriptor, int name, int type, int64_t count, const void *values) {
    enum { HANDLE = 0, BOOLEAN = 2, INT64, VOID_POINTER = 6, DESCRIPTOR = 15 };
    bool is_word = type == HANDLE || type == INT64 || type == VOID_POINTER || type == DESCRIPTOR;
    return descriptor->set(name, values, count * (is_word ? 8 : type == BOOLEAN ? 1 : 4));
}

API cudnnBackendGetAttribute(Descriptor *descriptor, int name, int, int64_t, int64_t *count, int64_t *values) {
    if (name == HEURISTIC_RESULTS) ((Descriptor *)values[0])->attributes[HEURISTIC_GRAPH] = {descriptor->get(HEURISTIC_GRAPH)};
    if (name == PLAN_WORKSPACE_SIZE) values[0] = 0;
    return *count = name == HEURISTIC_RESULTS || name == CONFIG_ENGINE || name == PLAN_WORKSPACE_SIZE, 0;
}

// Axes are in cuDNN's order: N, C, H, W.
struct CudnnTensor {
    Array values;
    std::vector<int64_t> dims, strides;

    CudnnTensor(const Descriptor &tensor, const Descriptor &pack)
        : values{nullptr, tensor.get(TENSOR_TYPE) == CUDNN_DATA_BFLOAT16}, dims(tensor.attributes.at(TENSOR_DIMENSIONS)),
          strides(tensor.attributes.at(TENSOR_STRIDES)) {
        for (size_t index = 0; index < pack.attributes.at(PACK_IDS).size(); index++)
            if (pack.get(PACK_IDS, index) == tensor.get(TENSOR_ID)) values.data = (void *)pack.get(PACK_POINTERS, index);
    }

    size_t size() const { return dims[0] * dims[1] * dims[2] * dims[3]; }
    size_t offset(int64_t n, int64_t c, int64_t h, int64_t w) const {
        return n * strides[0] + c * strides[1] + h * strides[2] + w * strides[3];
    }
};

static std::vector<double> convolve(const Descriptor &operation, const Descriptor &pack) {
    auto names = CONV_X_W_Y_NAMES.at(operation.type);
    const auto &geometry = operation.child(names[0]).attributes;
    auto strides = geometry.at(CONV_STRIDES), dilations = geometry.at(CONV_DILATIONS), padding = geometry.at(CONV_PRE_PADDINGS);
    CudnnTensor x(operation.child(names[1]), pack), w(operation.child(names[2]), pack), y(operation.child(names[3]), pack);
    std::vector<double> sums((operation.type == CONV_FORWARD ? y : operation.type == CONV_BACKWARD_DATA ? x : w).size());
    for (int64_t pixel = 0; pixel < y.dims[0] * y.dims[2] * y.dims[3]; pixel++)
        for (int64_t tap = 0; tap < w.dims[2] * w.dims[3]; tap++) {
            int64_t image = pixel / y.dims[3] / y.dims[2], y_row = pixel / y.dims[3] % y.dims[2], y_column = pixel % y.dims[3];
            int64_t w_row = tap / w.dims[3], x_row = y_row * strides[0] + w_row * dilations[0] - padding[0];
            int64_t w_column = tap % w.dims[3], x_column = y_column * strides[1] + w_column * dilations[1] - padding[1];
            if (x_row < 0 || x_row >= x.dims[2] || x_column < 0 || x_column >= x.dims[3]) continue;
            for (int64_t output = 0; output < w.dims[0]; output++)
                for (int64_t input = 0; input < w.dims[1]; input++) {
                    size_t x_index = x.offset(image, input, x_row, x_column), w_index = w.offset(output, input, w_row, w_column);
                    size_t y_index = y.offset(image, output, y_row, y_column);
                    if (operation.type == CONV_FORWARD) sums[y_index] += x.values.get(x_index) * w.values.get(w_index);
                    else if (operation.type == CONV_BACKWARD_DATA) sums[x_index] += y.values.get(y_index) * w.values.get(w_index);
                    else sums[w_index] += y.values.get(y_index) * x.values.get(x_index);
                }
        }
    return sums;
}

API cudnnBackendExecute(void *, Descriptor *plan, Descriptor *pack) {
    return issue("cudnnBackendExecute", [&graph = plan->child(PLAN_CONFIG).child(HEURISTIC_GRAPH), pack = *pack] {
        const Descriptor &conv = graph.child(GRAPH_OPERATIONS);
        std::vector<double> sums = convolve(conv, pack);
        int output_name = CONV_X_W_Y_NAMES.at(conv.type)[conv.type == CONV_FORWARD ? 3 : conv.type == CONV_BACKWARD_DATA ? 1 : 2];
        CudnnTensor output(conv.child(output_name), pack);
        for (size_t stage = 1; stage < graph.attributes.at(GRAPH_OPERATIONS).size(); stage++) {
            const Descriptor &operation = graph.child(GRAPH_OPERATIONS, stage);
            output = CudnnTensor(operation.child(OPERATION_POINTWISE_Y), pack);
            if (operation.child(OPERATION_POINTWISE).get(POINTWISE_MODE) == POINTWISE_ADD) {
                CudnnTensor addend(operation.child(OPERATION_POINTWISE_B), pack);
                for (size_t index = 0; index < sums.size(); index++) sums[index] += addend.values.get(index % addend.size());
            } else {
                for (double &sum : sums) sum = sum < 0 ? 0 : sum;
            }
        }
        for (size_t index = 0; index < sums.size(); index++) output.values.set(index, sums[index]);
    });
}

// ---- NCCL, for one rank, whose sums are its own values ----

NO_OP(ncclGetUniqueId) NO_OP(ncclCommInitRank) NO_OP(ncclGroupStart) NO_OP(ncclGroupEnd) NO_OP(ncclAllReduce)
