// Reads a kernel's declaration once, then checks each call against it and fills in the launch.
// It needs no torch, so the host model's tests refuse exactly what the binding refuses.
#pragma once

#include <algorithm>
#include <cstring>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "launch.h"

namespace ascend_sfa {

struct Dtype {
  const char* name;
  int32_t number;
  int64_t bytes;
};
inline constexpr Dtype kDtypes[] = {
    {"uint8", kUint8, 1},     {"int8", kInt8, 1},   {"int16", kInt16, 2},
    {"int32", kInt32, 4},     {"int64", kInt64, 8}, {"float16", kFloat16, 2},
    {"float32", kFloat32, 4}, {"bool", kBool, 1},   {"bfloat16", kBfloat16, 2}};

inline Dtype find_dtype(int32_t number) {
  for (const Dtype& dtype : kDtypes) {
    if (dtype.number == number) return dtype;
  }
  return {"that dtype", number, 0};
}

// Only the member that the parameter's kind names is read.
struct Argument {
  TensorView tensor;
  int64_t integer;
  double real;
};

class Declaration {
 public:
  explicit Declaration(const Kernel& declared) : kernel(declared) {
    for (const std::string& line : split(kernel.declaration, "\n")) read_line(line);
    if (cores_.empty()) refuse("the declaration has no `cores` line");
    if (tensors_.size() > kMaxTensors) refuse("there are more than ", kMaxTensors, " tensors");
    for (const std::string& field : split(kernel.size_fields, ";")) read_field(field);
    for (const Variable& variable : variables_) {
      if (!variable.is_defined) refuse("nothing gives a value to `", variable.name, "`");
    }
    schema = "(" + schema + ") -> ()";
  }

  const Kernel kernel;
  std::string schema;  // torch's, without the name

  // `arguments` are in the schema's order. A launch of no cores has no work.
  Launch prepare(const Argument* arguments, uint32_t available_cores) const {
    Launch launch{kernel.name, 0, static_cast<uint32_t>(tensors_.size()), {}, {}};
    Values values(variables_.size(), kUnknown);
    for (const Scalar& scalar : scalars_) {
      values[scalar.variable] = arguments[scalar.position].integer;
    }
    for (size_t i = 0; i < tensors_.size(); ++i) {
      launch.tensors[i] = arguments[tensors_[i].position].tensor;
      bind(tensors_[i], launch.tensors[i], values);
    }
    // What is left belongs to absent tensors.
    std::replace(values.begin(), values.end(), kUnknown, int64_t{0});
    for (size_t i = 0; i < tensors_.size(); ++i) {
      if (launch.tensors[i].dtype != kAbsent) check(tensors_[i], launch.tensors[i], values);
    }
    for (const auto& [name, value] : definitions_) values[name] = evaluate(value, values);
    for (const auto& [text, condition] : requirements_) {
      if (!evaluate(condition, values)) refuse("it must hold that", text);
    }
    for (const Field& field : fields_) fill(field, arguments, values, launch.sizes);
    int64_t cores = 0;
    for (const Expression& each : cores_) cores = std::max(cores, evaluate(each, values));
    launch.cores = static_cast<uint32_t>(std::min<int64_t>(cores, available_cores));
    return launch;
  }

 private:
  using Values = std::vector<int64_t>;
  static constexpr int64_t kUnknown = INT64_MIN;
  static constexpr size_t kNone = SIZE_MAX;

  struct Variable {
    std::string name;
    bool is_defined;
  };
  // An operator, then a variable or a number. An expression is read from left to right.
  struct Term {
    char operation;
    size_t variable;
    int64_t number;
  };
  using Expression = std::vector<Term>;
  struct Axis {
    Expression size;
    bool is_strided;
    size_t stride;
  };
  struct Tensor {
    std::string name, dtype_names;
    size_t position, is_present, dtype, item_bytes;
    size_t same_dtype_as = kNone;
    bool is_output, is_optional, is_aligned;
    std::vector<int32_t> dtypes;
    std::vector<Axis> axes;
  };
  struct Scalar {
    size_t position, variable;
    bool is_real;
  };
  struct Field {
    size_t offset, variable;
    size_t real_position;  // of a float's argument
    int64_t least, most;
  };

  template <typename... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    std::ostringstream message;
    ((message << kernel.name << ": ") << ... << parts);
    throw std::invalid_argument(message.str());
  }

  // Pieces of nothing but spaces are dropped.
  static std::vector<std::string> split(const std::string& text, const char* separators) {
    std::vector<std::string> pieces;
    for (size_t start = 0, end = 0; start < text.size(); start = end + 1) {
      end = std::min(text.find_first_of(separators, start), text.size());
      if (text.find_first_not_of(' ', start) >= end) continue;
      pieces.push_back(text.substr(start, end - start));
    }
    return pieces;
  }

  size_t variable(const std::string& name, bool defines) {
    size_t index = 0;
    while (index < variables_.size() && variables_[index].name != name) ++index;
    if (index == variables_.size()) variables_.push_back({name, false});
    variables_[index].is_defined |= defines;
    return index;
  }

  Expression read_expression(std::string text, bool a_bare_name_defines = false) {
    text.erase(std::remove(text.begin(), text.end(), ' '), text.end());
    Expression expression;
    char operation = '+';
    for (size_t start = 0, end = 0; start <= text.size(); start = end + 1) {
      end = std::min(text.find_first_of("+-*/%<>=", start), text.size());
      const std::string word = text.substr(start, end - start);
      if (word.empty()) refuse("cannot read `", text, "`");
      const bool defines = a_bare_name_defines && word == text;
      expression.push_back(std::isdigit(word[0]) ? Term{operation, kNone, std::stoll(word)}
                                                 : Term{operation, variable(word, defines), 0});
      operation = text[end];
      const bool compares = operation == '<' || operation == '>' || operation == '=';
      if (compares && text[++end] != '=') refuse("`", text, "` may compare by <=, >= or ==");
    }
    return expression;
  }

  // A comparison ends its left side: `a % 8 == b + 1` compares the two sums.
  int64_t evaluate(const Expression& expression, const Values& values) const {
    int64_t result = 0, left = 0;
    char comparison = 0;
    for (const auto& [operation, index, number] : expression) {
      const int64_t value = index == kNone ? number : values[index];
      if (value == 0 && (operation == '/' || operation == '%')) refuse("a divisor is 0");
      switch (operation) {
        case '+': result += value; break;
        case '-': result -= value; break;
        case '*': result *= value; break;
        case '/': result = (result + value - 1) / value; break;
        case '%': result %= value; break;
        default: comparison = operation, left = std::exchange(result, value);
      }
    }
    if (comparison == 0) return result;
    return comparison == '<' ? left <= result : comparison == '>' ? left >= result : left == result;
  }

  void read_line(const std::string& line) {
    const std::vector<std::string> words = split(line.substr(0, line.find('[')), " ");
    const std::string &kind = words.at(0), rest = line.substr(line.find(kind) + kind.size());
    if (kind == "cores") {
      cores_.push_back(read_expression(rest));
    } else if (kind == "let" && words.size() > 2) {
      const Expression value = read_expression(rest.substr(rest.find(words[1]) + words[1].size()));
      definitions_.emplace_back(variable(words[1], true), value);
    } else if (kind == "require") {
      requirements_.emplace_back(rest, read_expression(rest));
    } else if ((kind == "int" || kind == "bool" || kind == "float") && words.size() == 2) {
      const size_t position = add_parameter(kind, words[1]);
      scalars_.push_back({position, variable(words[1], true), kind == "float"});
    } else if ((kind == "in" || kind == "in?" || kind == "out" || kind == "out?") &&
               words.size() == 3 && line.find(']') != std::string::npos) {
      read_tensor(kind, words[1], words[2], line.substr(line.find('[') + 1));
    } else {
      refuse("cannot read `", line, "`");
    }
  }

  size_t add_parameter(const std::string& type, const std::string& name) {
    schema += (schema.empty() ? "" : ", ") + type + " " + name;
    return scalars_.size() + tensors_.size();
  }

  void read_tensor(const std::string& kind, const std::string& name, const std::string& dtypes,
                   const std::string& shape) {
    Tensor tensor;
    tensor.name = name;
    tensor.dtype_names = dtypes;
    tensor.is_output = kind[0] == 'o';
    tensor.is_optional = kind.back() == '?';
    tensor.is_aligned = tensor.is_output && shape.find("unaligned") == std::string::npos;
    const std::string alias = tensor.is_output ? "(" + name + "!)" : "";
    tensor.position = add_parameter("Tensor" + alias + (tensor.is_optional ? "?" : ""), name);
    tensor.is_present = variable("has_" + name, true);
    tensor.dtype = variable(name + "_dtype", true);
    tensor.item_bytes = variable(name + "_itemsize", true);
    for (const std::string& word : split(dtypes, "|")) {
      const auto known = std::find_if(std::begin(kDtypes), std::end(kDtypes),
                                      [&](const Dtype& dtype) { return word == dtype.name; });
      if (known != std::end(kDtypes)) {
        tensor.dtypes.push_back(known->number);
      } else {
        tensor.same_dtype_as = variable(word + "_dtype", false);
      }
    }
    for (std::string axis : split(shape.substr(0, shape.find(']')), ",")) {
      const size_t mark = axis.find('~');
      if (mark != std::string::npos) axis.erase(mark, 1);
      const size_t stride = variable(name + "_stride" + std::to_string(tensor.axes.size()), true);
      tensor.axes.push_back({read_expression(axis, true), mark != std::string::npos, stride});
    }
    if (tensor.axes.size() > kMaxRank) refuse(name, " has more than ", kMaxRank, " dimensions");
    tensors_.push_back(tensor);
  }

  void read_field(const std::string& text) {
    const std::vector<std::string> words = split(text, " ,");
    const std::string& type = words.at(0);
    const size_t bytes = type == "int64_t" ? 8 : 4;
    if (bytes == 4 && type != "uint32_t" && type != "int32_t" && type != "float") {
      refuse("a size is a uint32_t, int32_t, int64_t or float, not a ", type);
    }
    for (size_t i = 1; i < words.size(); ++i) {
      const size_t offset = (field_bytes_ + bytes - 1) / bytes * bytes;
      Field field{offset, variable(words[i], false), kNone, INT64_MIN, INT64_MAX};
      if (bytes == 4) field.least = type == "uint32_t" ? 0 : INT32_MIN, field.most = INT32_MAX;
      for (const Scalar& scalar : scalars_) {
        if (scalar.is_real && scalar.variable == field.variable) {
          field.real_position = scalar.position;
        }
      }
      if ((field.real_position != kNone) != (type == "float")) {
        refuse("`", words[i], "` must be a float in both places or in neither");
      }
      fields_.push_back(field);
      field_bytes_ = offset + bytes;
    }
  }

  // The first tensor that has an axis of some name gives that name its value.
  void bind(const Tensor& tensor, TensorView& view, Values& values) const {
    values[tensor.is_present] = view.dtype != kAbsent;
    values[tensor.dtype] = view.dtype;
    values[tensor.item_bytes] = find_dtype(view.dtype).bytes;
    if (view.dtype == kAbsent) {
      if (!tensor.is_optional) refuse(tensor.name, " must be a tensor");
      view = {nullptr, kAbsent, 0, {}, {}};
      return;
    }
    if (view.rank != tensor.axes.size()) {
      refuse(tensor.name, " must have ", tensor.axes.size(), " dimensions, not ", view.rank);
    }
    for (size_t axis = 0; axis < view.rank; ++axis) {
      const Expression& size = tensor.axes[axis].size;
      if (size.size() == 1 && size[0].variable != kNone && values[size[0].variable] == kUnknown) {
        values[size[0].variable] = view.shape[axis];
      }
    }
  }

  void check(const Tensor& tensor, const TensorView& view, Values& values) const {
    const bool is_listed = std::count(tensor.dtypes.begin(), tensor.dtypes.end(), view.dtype) > 0;
    const size_t twin = tensor.same_dtype_as;
    if (!is_listed && (twin == kNone || values[twin] != view.dtype)) {
      refuse(tensor.name, " must have a dtype of ", tensor.dtype_names, ", not ",
             find_dtype(view.dtype).name);
    }
    for (size_t axis = 0; axis < view.rank; ++axis) {
      const int64_t size = evaluate(tensor.axes[axis].size, values);
      if (view.shape[axis] != size) {
        refuse(tensor.name, " must have shape ", size, " on axis ", axis, ", not ",
               view.shape[axis]);
      }
    }
    const bool is_empty = std::count(view.shape, view.shape + view.rank, 0) > 0;
    int64_t dense = 1, run = 1;  // `run` counts the elements inside the innermost strided axis
    bool is_in_run = true;
    for (size_t axis = view.rank; axis-- > 0;) {
      // torch gives any stride to an axis that is never stepped along.
      const int64_t stride = is_empty || view.shape[axis] == 1 ? dense : view.strides[axis];
      const bool is_strided = tensor.axes[axis].is_strided;
      if (!is_strided && stride != dense) refuse(tensor.name, " must be contiguous on axis ", axis);
      if (stride < run && !is_empty) refuse(tensor.name, " must not overlap itself on axis ", axis);
      values[tensor.axes[axis].stride] = stride;
      dense = stride * view.shape[axis];
      is_in_run &= !is_strided;
      if (is_in_run) run = dense;
    }
    // Kernels give every 32-byte block one writer by counting from the start of the tensor.
    const auto address = reinterpret_cast<uintptr_t>(view.data);
    if (tensor.is_aligned && !is_empty && address % kBlockBytes != 0) {
      refuse(tensor.name, " must start on a 32-byte boundary");
    }
  }

  void fill(const Field& field, const Argument* arguments, const Values& values,
            uint8_t* sizes) const {
    const auto store = [&](auto value) { std::memcpy(sizes + field.offset, &value, sizeof value); };
    if (field.real_position != kNone) {
      return store(static_cast<float>(arguments[field.real_position].real));
    }
    const int64_t value = values[field.variable];
    if (value < field.least || value > field.most) {
      refuse(variables_[field.variable].name, " must lie between ", field.least, " and ",
             field.most, ", not at ", value);
    }
    field.most == INT64_MAX ? store(value) : store(static_cast<int32_t>(value));
  }

  std::vector<Variable> variables_;
  std::vector<Tensor> tensors_;
  std::vector<Scalar> scalars_;
  std::vector<Field> fields_;
  size_t field_bytes_ = 0;
  std::vector<std::pair<std::string, Expression>> requirements_;
  std::vector<std::pair<size_t, Expression>> definitions_;
  std::vector<Expression> cores_;
};

}  // namespace ascend_sfa
