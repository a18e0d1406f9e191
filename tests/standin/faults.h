// Planted faults: "DAMAGE", or "DAMAGE if CONDITION NUMBER". README.md lists both.
#pragma once
#include <ATen/ATen.h>
#include <ATen/core/stack.h>

#include <sstream>

struct Fault {
  std::string damage, condition;
  double number = 0;

  explicit Fault(const std::string& text = "") {
    std::string word;
    std::istringstream(text) >> damage >> word >> condition >> number;
  }

  // `t` is one operand on the host, and `arguments` are all of the job's.
  bool strikes(const at::Tensor& t, bool is_first, at::ArrayRef<c10::IValue> arguments) const {
    if (t.is_sparse()) return strikes(t._values(), is_first, arguments);
    const auto n = int64_t(number);
    const auto sizes = t.sizes();
    if (condition == "strided") return !t.is_contiguous() || t.is_conj() || t.is_neg();
    if (condition == "offset") return t.storage_offset() != 0;
    if (condition == "rank5") return t.dim() > 4;
    if (condition == "size") return std::count(sizes.begin(), sizes.end(), n);
    if (condition == "longer") return t.dim() && *std::max_element(sizes.begin(), sizes.end()) > n;
    if (condition == "ragged") return is_first && t.dim() && t.size(-1) % n;
    if (condition == "misaligned") return t.storage_offset() % n;
    if (condition == "beyond") return large(t).any().item<bool>();
    if (condition == "masked") return t.dim() && t.isneginf().all(-1).any().item<bool>();
    if (condition == "argument") return std::any_of(arguments.begin(), arguments.end(), [&](auto& each) { return holds(each, n); });
    TORCH_CHECK(condition.empty(), "the stand-in knows no condition ", condition);
    return true;
  }

  // Runs the kernel, whose arguments lie on the stack from `first` on, and does the damage.
  void spoil(const c10::FunctionSchema& schema, torch::jit::Stack& stack, size_t first, const std::function<void()>& kernel) const {
    const auto operands = first < stack.size() ? tensors_in(stack[first]) : std::vector<at::Tensor>();
    const at::Tensor culprits = condition == "beyond" && !operands.empty() ? large(operands[0]) : at::Tensor();
    std::vector<at::Tensor> before;
    if (damage == "stale")
      for (auto& each : operands) before.push_back(each.clone());
    if (damage == "stuck")
      for (size_t i = first; i < stack.size(); ++i) stack[i] = with_first_index(stack[i]);
    kernel();
    const auto results = schema.returns().empty() ? operands : tensors_in(stack[first]);
    for (size_t i = first; damage == "wrong" && i < stack.size(); ++i)
      for (auto& each : tensors_in(stack[i])) each.zero_();
    for (size_t i = 0; i < results.size(); ++i) {
      const at::Tensor t = results[i].is_sparse() ? results[i]._values() : results[i];
      if (damage == "tail" && t.dim()) t.slice(0, t.size(0) * 3 / 4).zero_();  // as when an index wraps
      if (damage == "edge" && t.dim()) t.slice(-1, -1).zero_();
      if (damage == "scaled") t.copy_(t * 1.5);
      if (damage == "shifted") t.copy_(t.roll(1));
      if (damage == "rounded") t.copy_(t.to(at::kFloat));
      if (damage == "stale" && t.sizes() == before[i].sizes()) t.copy_(before[i]);
      if (damage == "nan" && t.is_floating_point()) {
        if (culprits.defined() && culprits.sizes() == t.sizes() && culprits.any().item<bool>()) t.masked_fill_(culprits, NAN);
        else t.fill_(NAN);
      }
    }
  }

 private:
  at::Tensor large(const at::Tensor& t) const { return t.to(at::kDouble).abs().gt(number) & t.isfinite(); }

  static bool holds(const c10::IValue& value, int64_t n) {
    if (!value.isList()) return value.isInt() && value.toInt() == n;
    const auto items = value.toListRef();
    return std::any_of(items.begin(), items.end(), [&](auto& each) { return holds(each, n); });
  }

  static std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
    std::vector<at::Tensor> found;
    for (auto& each : value.isList() ? value.toListRef() : at::ArrayRef<c10::IValue>(value))
      if (each.isTensor() && each.toTensor().defined()) found.push_back(each.toTensor());
    return found;
  }

  static c10::IValue with_first_index(const c10::IValue& value) {
    if (value.isTensor() && value.toTensor().defined() && value.toTensor().scalar_type() == at::kLong)
      return value.toTensor().flatten()[0].expand_as(value.toTensor()).contiguous();
    if (!value.isList()) return value;
    c10::impl::GenericList items(value.toList().elementType());
    for (auto& each : value.toListRef()) items.push_back(with_first_index(each));
    return items;
  }
};
