// Gives the stand-in's empty kernels their results. torch's CUDA operator runs as always, and makes the outputs.
// If it launched a kernel, the same operator's CPU version is queued on that stream, over the same memory.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>
#include <ATen/record_function.h>

#include <cstdlib>
#include <mutex>

#include "device.h"

namespace {

struct Call : at::ObserverContext {
  Call(c10::OperatorHandle op, c10::ArrayRef<const c10::IValue> inputs)
      : op(op), inputs(inputs.begin(), inputs.end()), launches_before(stand_in::launches().count) {}

  c10::OperatorHandle op;
  std::vector<c10::IValue> inputs;
  long launches_before;
};

thread_local bool is_inside_operator;
// Taken for good at exit, so that no stream is inside torch while torch is being torn down.
auto& computing = *new std::mutex;

at::Tensor on_cpu(const at::Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  if (!tensor.is_cuda()) return tensor.detach().clone();  // a kernel takes such arguments by value
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(at::kCPU));
}

c10::IValue on_cpu(const c10::IValue& value) {
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    bool is_number = tensor.defined() && tensor.unsafeGetTensorImpl()->is_wrapped_number();
    return is_number ? tensor : on_cpu(tensor);
  }
  if (value.isDevice()) return at::Device(at::kCPU);
  if (value.isGenerator()) return {};
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t index = 0; index < list.size(); index++) list.set(index, on_cpu(list.get(index)));
  return list;
}

void store(const c10::IValue& output, const c10::IValue& result) {
  if (output.isTensor() && output.toTensor().defined() && result.toTensor().defined()) {
    const at::Tensor &to = output.toTensor(), &from = result.toTensor();
    if (to.numel() == from.numel() && to.data_ptr() != from.data_ptr()) to.copy_(from.reshape(to.sizes()));
  } else if (output.isList()) {
    for (size_t index = 0; index < output.toList().size(); index++)
      store(output.toList().get(index), result.toList().get(index));
  }
}

// Operators that only call others are left to those. So is a copy to or from the host, which moves real bytes.
bool launches_kernels(const c10::OperatorHandle& op, c10::ArrayRef<const c10::IValue> inputs) {
  const std::string& name = op.operator_name().name;
  if (name == "aten::copy_") return inputs[0].toTensor().is_cuda() && inputs[1].toTensor().is_cuda();
  return name.rfind("aten::", 0) == 0 && op.hasKernelForDispatchKey(c10::DispatchKey::CUDA);
}

// A subclass such as DTensor calls the operator again on its plain tensors.
bool is_subclass(const c10::IValue& value) {
  if (value.isTensor()) return value.toTensor().key_set().has(c10::DispatchKey::Python);
  return value.isList() && std::any_of(value.toListRef().begin(), value.toListRef().end(), is_subclass);
}

std::unique_ptr<at::ObserverContext> before(const at::RecordFunction& function) {
  auto name = function.operator_name();
  if (is_inside_operator || !name) return nullptr;
  auto op = c10::Dispatcher::singleton().findOp(*name);
  auto inputs = function.inputs();
  if (!op || !launches_kernels(*op, inputs) || std::any_of(inputs.begin(), inputs.end(), is_subclass)) return nullptr;
  is_inside_operator = true;
  return std::make_unique<Call>(*op, inputs);
}

void after(const at::RecordFunction& function, at::ObserverContext* context) {
  if (!context) return;
  const Call& call = *static_cast<Call*>(context);
  if (auto launches = stand_in::launches(); launches.count != call.launches_before) {
    std::vector<c10::IValue> inputs, outputs;
    for (auto& input : call.inputs) inputs.push_back(on_cpu(input));
    for (auto& output : function.outputs()) outputs.push_back(on_cpu(output));
    stand_in::enqueue(launches.stream, [op = call.op, inputs, outputs] {
      std::lock_guard lock(computing);
      c10::InferenceMode without_autograd;
      is_inside_operator = true;
      auto stack = inputs;
      op.callBoxed(stack);
      for (size_t index = 0; index < outputs.size(); index++) store(outputs[index], stack[index]);
    });
  }
  is_inside_operator = false;
}

const bool installed = [] {
  at::RecordFunctionCallback callback(before, after);
  at::addGlobalCallback(callback.needsInputs(true).needsOutputs(true).scopes({at::RecordScope::FUNCTION}));
  return std::atexit([] { computing.lock(); }) == 0;
}();

}  // namespace
