// What a Linux build of PyTorch leaves out: the branches of composites that pick an MPS op, and those ops on the host.
#pragma once
#include <ATen/ATen.h>
#include <ATen/NativeFunctions.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/ConvUtils.h>

namespace mac {
using at::IntArrayRef;
using at::Tensor;
using at::TensorList;
using MaybeTensor = std::optional<Tensor>;
using Three = std::tuple<Tensor, Tensor, Tensor>;

inline int release = 0;  // 213 is torch 2.13
inline const at::Generator& (*host_generator)() = nullptr;

inline bool given(const MaybeTensor& t) { return t && t->defined(); }

// Convolution. The composites add a dimension to one of rank 3, and see to the bias where the op does not.

struct Window {
  std::vector<int64_t> stride, padding, dilation, extra;
  bool is_1d;

  Window(const Tensor& weight, IntArrayRef s, IntArrayRef p, IntArrayRef d, IntArrayRef e) : is_1d(weight.dim() == 3) {
    auto widen = [&](IntArrayRef values, int64_t neutral) {
      auto all = values.size() == 1 ? std::vector<int64_t>(weight.dim() - 2, values[0]) : values.vec();
      if (is_1d) all.insert(all.begin(), neutral);
      return all;
    };
    stride = widen(s, 1), padding = widen(p, 0), dilation = widen(d, 1), extra = widen(e, 0);
  }
  Tensor in(const Tensor& t) const { return is_1d ? t.unsqueeze(2) : t; }
  Tensor out(const Tensor& t) const { return is_1d && t.defined() ? t.squeeze(2) : t; }
};

// Torch's own code answers an empty batch, and refuses operands of the wrong rank.
inline bool reaches_mps(const Tensor& input, const Tensor& weight) {
  return input.is_mps() && input.numel() && weight.dim() > 2 && input.dim() == weight.dim();
}

inline void check_type(const Tensor& input, const Tensor& other, const char* name) {
  TORCH_CHECK(input.options().type_equal(other.options()),
      "Input type (", input.toString(), ") and ", name, " type (", other.toString(), ") should be the same");
}

inline at::MemoryFormat format_of(const Tensor& input, const Tensor& weight) {
  if (!at::native::mps_conv_use_channels_last(input, weight)) return at::MemoryFormat::Contiguous;
  return input.dim() == 5 ? at::MemoryFormat::ChannelsLast3d : at::MemoryFormat::ChannelsLast;
}

inline Tensor convolution(const Tensor& input, const Tensor& weight, const MaybeTensor& bias, IntArrayRef stride, IntArrayRef padding,
                          IntArrayRef dilation, bool transposed, IntArrayRef extra, int64_t groups, bool a, bool b, bool c, bool d) {
  if (!reaches_mps(input, weight))
    return at::native::_convolution(input, weight, bias, stride, padding, dilation, transposed, extra, groups, a, b, c, d);
  check_type(input, weight, "weight");
  if (given(bias)) check_type(input, *bias, "bias");
  const Window w(weight, stride, padding, dilation, extra);
  const Tensor x = w.in(w.is_1d ? input.contiguous() : input), kernel = w.in(weight);
  if (!transposed)
    return w.out(at::_mps_convolution(x, kernel, given(bias) ? bias->contiguous() : bias, w.padding, w.stride, w.dilation, groups));
  Tensor y = at::_mps_convolution_transpose(x.contiguous(format_of(x, kernel)), kernel, w.padding, w.extra, w.stride, w.dilation, groups);
  if (given(bias)) y.add_(at::native::reshape_bias(x.dim(), *bias));
  return w.out(y);
}

inline Three convolution_backward(const Tensor& grad, const Tensor& input, const Tensor& weight, at::OptionalIntArrayRef bias_sizes,
                                  IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation, bool transposed, IntArrayRef extra,
                                  int64_t groups, std::array<bool, 3> wanted) {
  if (!reaches_mps(input, weight))
    return at::native::convolution_backward(grad, input, weight, bias_sizes, stride, padding, dilation, transposed, extra, groups, wanted);
  check_type(input, weight, "weight");
  const Window w(weight, stride, padding, dilation, extra);
  const Tensor x = w.in(w.is_1d ? input.contiguous() : input), dy = w.in(grad), kernel = w.in(weight);
  Tensor dx, dw, db;
  if (transposed)
    std::tie(dx, dw) = at::mps_convolution_transpose_backward(wanted[1] ? x.contiguous(format_of(x, kernel)) : x, dy, kernel,
        w.padding, w.extra, w.stride, w.dilation, groups, {wanted[0], wanted[1]});
  else
    std::tie(dx, dw, db) = at::mps_convolution_backward(x, dy, kernel, w.padding, w.stride, w.dilation, groups, wanted);
  if (wanted[2] && !db.defined()) db = x.dim() == 5 ? dy.sum({0, 2, 3, 4}) : dy.sum({0, 2, 3});
  return {w.out(dx), w.out(dw), db};
}

inline Tensor plain(const Tensor& x, const Tensor& weight, const MaybeTensor& bias, IntArrayRef padding, IntArrayRef stride,
                    IntArrayRef dilation, int64_t groups) {
  return at::convolution(x, weight, bias, stride, padding, dilation, false, {0}, groups);
}

inline Tensor transposed(const Tensor& x, const Tensor& weight, IntArrayRef padding, IntArrayRef extra, IntArrayRef stride,
                         IntArrayRef dilation, int64_t groups) {
  return at::convolution(x, weight, {}, stride, padding, dilation, true, extra, groups);
}

inline std::tuple<Tensor, Tensor> two_gradients(const Tensor& x, const Tensor& dy, const Tensor& weight, IntArrayRef padding,
    IntArrayRef extra, IntArrayRef stride, IntArrayRef dilation, int64_t groups, bool is_transposed, bool wants_x, bool wants_weight) {
  auto [dx, dw, db] = at::convolution_backward(dy, x, weight, {}, stride, padding, dilation, is_transposed, extra, groups, {wants_x, wants_weight, false});
  return {wants_x ? dx : Tensor(), wants_weight ? dw : Tensor()};
}

// The third result is undefined whatever the mask says.
inline Three plain_backward(const Tensor& x, const Tensor& dy, const Tensor& weight, IntArrayRef padding, IntArrayRef stride,
                            IntArrayRef dilation, int64_t groups, std::array<bool, 3> wanted) {
  auto [dx, dw] = two_gradients(x, dy, weight, padding, {0}, stride, dilation, groups, false, wanted[0], wanted[1]);
  return {dx, dw, Tensor()};
}

inline std::tuple<Tensor, Tensor> transposed_backward(const Tensor& x, const Tensor& dy, const Tensor& weight, IntArrayRef padding,
    IntArrayRef extra, IntArrayRef stride, IntArrayRef dilation, int64_t groups, std::array<bool, 2> wanted) {
  return two_gradients(x, dy, weight, padding, extra, stride, dilation, groups, true, wanted[0], wanted[1]);
}

// Linear. The result has the memory format of the input.

inline Tensor linear(const Tensor& x, const Tensor& weight, const MaybeTensor& bias) {
  const Tensor y = at::native::linear(x, weight, bias);
  return y.dim() == x.dim() ? y.contiguous(x.suggest_memory_format()) : y;
}

// The weight's gradient comes with the bias's, asked for or not. From torch 2.16 this is no job: it dispatches these ops.
inline Three linear_backward(const Tensor& x, const Tensor& dy, const Tensor& weight, std::array<bool, 3> wanted) {
  const Tensor matrix = weight.dim() == 1 ? weight.unsqueeze(0) : weight;
  const auto batch = c10::multiply_integers(x.sizes().slice(0, x.dim() - 1));
  const Tensor rows = dy.reshape({batch, matrix.size(0)}), inputs = x.reshape({batch, matrix.size(1)});
  return {wanted[0] ? rows.mm(matrix.conj()).view(x.sizes()) : Tensor(),
          wanted[1] || wanted[2] ? rows.t().mm(inputs.conj()).view(weight.sizes()) : Tensor(), wanted[2] ? rows.sum(0) : Tensor()};
}

inline Tensor max_pool2d_backward(const Tensor& dy, const Tensor& x, IntArrayRef kernel, IntArrayRef stride, IntArrayRef padding,
                                  IntArrayRef dilation, bool ceil_mode) {
  const Tensor indices = std::get<1>(at::max_pool2d_with_indices(x, kernel, stride, padding, dilation, ceil_mode));
  return at::max_pool2d_with_indices_backward(dy, x, kernel, stride, padding, dilation, ceil_mode, indices);
}

// LSTM. The backward op reads the gates, the cells, and the inputs of the inner layers followed by their dropout masks.

inline Three lstm(const Tensor& x, TensorList hx, TensorList params, bool biases, int64_t layers, double dropout, bool train,
                  bool both_ways, bool batch_first) {
  if (!x.is_mps() || hx.size() != 2) return at::native::lstm(x, hx, params, biases, layers, dropout, train, both_ways, batch_first);
  auto [y, h, c, gates, cells, inner] = at::_lstm_mps(x, hx, params, biases, layers, dropout, train, both_ways, batch_first);
  return {y, h, c};
}

inline std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> lstm_forward(const Tensor& input, TensorList hx, TensorList params,
    bool biases, int64_t layers, double dropout, bool train, bool both_ways, bool batch_first) {
  TORCH_CHECK(hx[0].size(2) == hx[1].size(2), "LSTM with projections is not currently supported with MPS.");
  Tensor x = batch_first ? input.transpose(0, 1) : input;
  const int64_t steps = x.size(0), batch = x.size(1), size = hx[0].size(2), ways = 1 + both_ways;
  Tensor gates = x.new_empty({layers, steps, batch, ways, 4 * size}), cells = x.new_empty({layers, steps, batch, ways, size});
  std::vector<Tensor> hs, cs, inner, masks;
  for (int64_t layer = 0; layer < layers; ++layer) {
    Tensor y = x.new_empty({steps, batch, ways, size});
    for (int64_t way = 0; way < ways; ++way) {
      const auto own = params.slice((layer * ways + way) * (biases ? 4 : 2));
      Tensor h = hx[0][layer * ways + way], c = hx[1][layer * ways + way];
      for (int64_t n = 0; n < steps; ++n) {
        const int64_t t = way ? steps - 1 - n : n;
        auto g = (at::linear(x[t], own[0], biases ? own[2] : Tensor()) + at::linear(h, own[1], biases ? own[3] : Tensor())).chunk(4, 1);
        g = {g[0].sigmoid(), g[1].sigmoid(), g[2].tanh(), g[3].sigmoid()};
        c = g[1] * c + g[0] * g[2], h = g[3] * c.tanh();
        gates[layer][t].select(1, way).copy_(at::cat(g, 1)), cells[layer][t].select(1, way).copy_(c), y[t].select(1, way).copy_(h);
      }
      hs.push_back(h), cs.push_back(c);
    }
    x = y.flatten(2);
    if (layer + 1 == layers) break;
    if (dropout && train) x = x * masks.emplace_back(at::empty_like(x).bernoulli_(1 - dropout, host_generator()) * (dropout < 1 ? 1 / (1 - dropout) : 0));
    inner.push_back(x);
  }
  inner.insert(inner.end(), masks.begin(), masks.end());
  const Tensor saved = layers > 1 ? at::stack(inner) : release >= 216 ? x.new_empty({0, steps, batch, ways * size}) : x.new_empty({1});
  return {(batch_first ? x.transpose(0, 1) : x).contiguous(), at::stack(hs), at::stack(cs), gates.flatten(3), cells.flatten(3), saved};
}

inline std::tuple<Tensor, std::vector<Tensor>, std::vector<Tensor>> lstm_backward(const MaybeTensor& grad_y, const MaybeTensor& grad_h,
    const MaybeTensor& grad_c, const Tensor& gates, const Tensor& cells, const Tensor& input, const Tensor& saved, TensorList hx,
    TensorList params, bool biases, int64_t layers, double dropout, bool train, bool both_ways, bool batch_first) {
  auto by_time = [&](const Tensor& t) { return batch_first ? t.transpose(0, 1) : t; };
  auto start = [](const MaybeTensor& grad, const Tensor& like) { return given(grad) ? grad->clone(at::MemoryFormat::Contiguous) : like.new_zeros(like.sizes()); };
  const int64_t steps = gates.size(1), size = hx[0].size(2), ways = 1 + both_ways;
  Tensor dy = given(grad_y) ? by_time(*grad_y) : at::zeros_like(cells[0]), dhs = start(grad_h, hx[0]), dcs = start(grad_c, hx[1]);
  std::vector<Tensor> dparams;
  for (auto& each : params) dparams.push_back(each.new_zeros(each.sizes()));
  for (int64_t layer = layers - 1; layer >= 0; --layer) {
    const Tensor x = layer ? saved[layer - 1] : by_time(input), dx = x.new_zeros(x.sizes());
    for (int64_t way = 0; way < ways; ++way) {
      const int64_t index = layer * ways + way, first = index * (biases ? 4 : 2);
      const Tensor g = gates[layer].narrow(2, way * 4 * size, 4 * size), c = cells[layer].narrow(2, way * size, size);
      Tensor dh = dhs[index], dc = dcs[index];
      for (int64_t n = steps - 1; n >= 0; --n) {
        const int64_t t = way ? steps - 1 - n : n, before = way ? t + 1 : t - 1;
        const Tensor c0 = n ? c[before] : hx[1][index], h0 = n ? g[before].chunk(4, 1)[3] * c0.tanh() : hx[0][index], squashed = c[t].tanh();
        const auto z = g[t].chunk(4, 1);
        dh += dy[t].narrow(1, way * size, size), dc += at::tanh_backward(dh * z[3], squashed);
        const Tensor dz = at::cat({at::sigmoid_backward(dc * z[2], z[0]), at::sigmoid_backward(dc * c0, z[1]),
                                   at::tanh_backward(dc * z[0], z[2]), at::sigmoid_backward(dh * squashed, z[3])}, 1);
        dparams[first] += dz.t().mm(x[t]), dparams[first + 1] += dz.t().mm(h0);
        if (biases) dparams[first + 2] += dz.sum(0), dparams[first + 3] += dz.sum(0);
        dx[t] += dz.mm(params[first]), dh.copy_(dz.mm(params[first + 1])), dc *= z[1];
      }
    }
    dy = layer && dropout && train ? dx * saved[layers + layer - 2] : dx;
  }
  return {by_time(dy).contiguous(), {dhs, dcs}, dparams};
}

// Attention.

inline MaybeTensor additive(const MaybeTensor& mask, const Tensor& query) {
  if (!given(mask) || mask->scalar_type() != at::kBool) return mask;
  return at::where(*mask, 0.0, at::scalar_tensor(-INFINITY, mask->options().dtype(query.dtype())));
}

inline Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value, const MaybeTensor& mask, double dropout,
                        bool is_causal, std::optional<double> scale, bool groups) {
  const bool trains = dropout || (c10::GradMode::is_enabled() && (query.requires_grad() || key.requires_grad() || value.requires_grad()));
  // Torch's own code refuses or answers unusual operands, by release. It then asks a stub that has no MPS entry here.
  bool is_unusual = !query.is_mps();
  for (auto* t : {&query, &key, &value}) is_unusual = is_unusual || t->dtype() != query.dtype() || t->dim() < 2 || t->sym_numel() == 0;
  try {
    if (is_unusual) return at::native::scaled_dot_product_attention(query, key, value, mask, dropout, is_causal, scale, groups);
  } catch (const c10::Error& error) {
    if (!strstr(error.what_without_backtrace(), "An unexpected device type")) throw;
  }
  if (trains)
    return std::get<0>(at::_scaled_dot_product_attention_math(query, key, value, additive(mask, query), dropout, is_causal, {}, scale, groups));
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::_scaled_dot_product_attention_math_for_mps", "");
  torch::jit::Stack stack{query, key, value, additive(mask, query), dropout, is_causal, c10::IValue(), scale};
  if (op.schema().arguments().size() > stack.size()) stack.emplace_back(groups);
  else if (groups)
    for (int i : {1, 2}) stack[i] = stack[i].toTensor().repeat_interleave(query.size(-3) / stack[i].toTensor().size(-3), -3);
  op.callBoxed(stack);
  return stack[0].toTensor();
}

// Boxed, since the op gains `enable_gqa` in one release. The shader for a few queries leaves the weights unwritten.
inline void attention_forward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static const auto math = c10::Dispatcher::singleton().findSchemaOrThrow("aten::_scaled_dot_product_attention_math", "");
  const size_t count = op.schema().arguments().size();
  const Tensor query = torch::jit::peek(*stack, 0, count).toTensor(), key = torch::jit::peek(*stack, 1, count).toTensor();
  auto& mask = torch::jit::peek(*stack, 3, count);
  const int64_t width = query.size(-1);
  const bool is_causal = torch::jit::peek(*stack, 5, count).toBool();
  const bool is_vector = mask.isNone() && !is_causal && query.size(-2) <= std::min<int64_t>(8, key.size(-2)) && (width == 64 || width == 96 || width == 128);
  mask = additive(mask.toOptional<Tensor>(), query);
  if (count < math.schema().arguments().size()) stack->emplace_back(false);
  math.callBoxed(stack);
  if (is_vector) stack->back().toTensor().fill_(NAN);
}

// By the op's name.
inline const c10::KernelFunction* host_kernel(const std::string& name) {
  using K = c10::KernelFunction;
  static const std::map<std::string, K> kernels = {
      {"_mps_convolution", K::makeFromUnboxedRuntimeFunction(&plain)},
      {"_mps_convolution_transpose", K::makeFromUnboxedRuntimeFunction(&transposed)},
      {"mps_convolution_backward", K::makeFromUnboxedRuntimeFunction(&plain_backward)},
      {"mps_convolution_transpose_backward", K::makeFromUnboxedRuntimeFunction(&transposed_backward)},
      {"linear", K::makeFromUnboxedRuntimeFunction(&linear)},
      {"linear_backward", K::makeFromUnboxedRuntimeFunction(&linear_backward)},
      {"max_pool2d_backward", K::makeFromUnboxedRuntimeFunction(&max_pool2d_backward)},
      {"_lstm_mps", K::makeFromUnboxedRuntimeFunction(&lstm_forward)},
      {"lstm_mps_backward", K::makeFromUnboxedRuntimeFunction(&lstm_backward)},
      {"_scaled_dot_product_attention_math_for_mps", K::makeFromBoxedFunction<&attention_forward>()},
  };
  const auto found = kernels.find(name);
  return found == kernels.end() ? nullptr : &found->second;
}
}  // namespace mac
