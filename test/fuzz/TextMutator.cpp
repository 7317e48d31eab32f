//===- TextMutator.cpp - Changing text by its tokens ----------------------===//

#include "TextMutator.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

using namespace llvm;
using fuzz::Random;

/// Each string lists words that can replace each other.
static constexpr StringLiteral families[] = {
    "f32 f16 bf16 f64",
    ("f32 f16 bf16 f64 i1 i8 i32 i64 index f8E4M3FN f128 tf32 i4 i128 i0 ui8 "
     "si32 complex<f32> vector<4xf32>"),
    "i1 i8 i16 i32 i64 index",
    "sum avg max min product",
    "\"parallel\" \"reduction\"",
    "tensor memref vector",
    "d0 d1 d2 d3 0 1 (d0+d1) (d0*2) (d0\tmod\t2) (3-d0)",
    "s0 s1 s2 0 (s0*s0) (s0-9) (s0\tfloordiv\t2) (4\tceildiv\ts0) (s0\tmod\t0)",
    ("arith.addf arith.subf arith.mulf arith.divf arith.remf arith.maximumf "
     "arith.minimumf arith.maxnumf math.powf math.atan2 math.copysign"),
    ("arith.addi arith.subi arith.muli arith.divsi arith.divui arith.remsi "
     "arith.remui arith.floordivsi arith.ceildivsi arith.minsi arith.maxui "
     "arith.andi arith.xori arith.shli math.ipowi"),
    ("math.exp math.erf math.sin math.tanh math.sqrt math.rsqrt math.absf "
     "math.round math.cbrt arith.negf"),
    "collective.all_gather collective.all_to_all",
    "collective.all_reduce collective.reduce_scatter",
    "program.workspace program.constants program.scratch program.failed_site",
    "program.record_event program.wait_event",
    "\"compute\" \"collective\"",
    "\"cpu\" \"gpu\"",
    "declared wanted gradient inputs outputs outer unit order",
    ("dtensor.writes dtensor.gradient_of dtensor.tangent_of dtensor.primal "
     "dtensor.saved dtensor.typical dtensor.format"),
    ("dtensor.distributed dtensor.state dtensor.absent dtensor.per_rank "
     "dtensor.backward dtensor.strict"),
    "F32 F16 BF16 F64 BOOL I8 I64 U8 F8_E4M3",
    ("\"colwise\" \"rowwise\" \"colwise_rep\" \"rowwise_split_input\" "
     "\"packed_colwise\" \"packed_rowwise\" \"unit_colwise\" \"unit_rowwise\" "
     "\"embedding_rowwise\" \"sequence_parallel\" \"local_params\" "
     "\"grouped_gemm\" \"moe_tp_experts\" \"ep_dispatch_experts\" "
     "\"all_reduce\""),
    ("\"replicate\" \"shard(0)\" \"shard(-1)\" \"shard(9)\" \"partial\" "
     "\"partial(max)\" \"shard(0,unit=2)\" \"shard(1,outer=3)\""),
    ("\"declared\" \"wanted\" \"gradient\" \"local\" \"inputs\" \"outputs\" "
     "\"parameters\""),
    "f4 f2 f8 i8 i1 b1 V2 O U4",
    "true false True False null [] {} unit 0.5 \"\"",
};

static constexpr StringLiteral largeNumbers[] = {"-1",
                                                 "-2",
                                                 "33",
                                                 "1024",
                                                 "65536",
                                                 "1048576",
                                                 "2147483647",
                                                 "2147483648",
                                                 "4294967296",
                                                 "1099511627776",
                                                 "4611686018427387904",
                                                 "9223372036854775807",
                                                 "-9223372036854775808",
                                                 "18446744073709551616"};

static constexpr StringLiteral strings[] = {
    R"("")",      R"("*")",   R"("*.*")",         R"("[")",    R"("a\"b\\")",
    R"("a\nb")",  R"("\FF")", R"("\00")",         R"("层.é")", R"("{0}%s%n")",
    R"("a..b.")", R"("tp")",  R"("dtensor_main")"};

using Tokens = std::vector<std::string>;

static bool isNumber(StringRef token) {
  return !token.empty() && all_of(token, isDigit);
}

static size_t measureToken(StringRef text, StringRef previous) {
  if (text.front() == '"') {
    size_t end = 1;
    while (end < text.size() && text[end] != '"')
      end += text[end] == '\\' ? 2 : 1;
    return end + 1;
  }
  if (text.starts_with("->"))
    return 2;
  // A shape such as 4x?xf32 is several tokens.
  if (text.front() == 'x' && (isNumber(previous) || previous == "?"))
    return 1;
  StringRef digits = text.take_while(isDigit);
  if (!digits.empty() && !text.substr(digits.size()).starts_with("."))
    return digits.size();
  auto isInWord = [](char c) {
    return isAlnum(c) || StringRef("_.%#@^!").contains(c);
  };
  return std::max<size_t>(text.take_while(isInWord).size(), 1);
}

static Tokens tokenize(StringRef text) {
  Tokens tokens;
  while (!text.empty()) {
    size_t length =
        measureToken(text, tokens.empty() ? StringRef() : tokens.back());
    tokens.emplace_back(text.take_front(length));
    text = text.substr(length);
  }
  return tokens;
}

std::string fuzz::makePlacement(Random &random) {
  if (random.oneIn(4))
    return "replicate";
  if (random.oneIn(3))
    return formatv("partial({0})",
                   random.pick(ArrayRef<StringRef>{"sum", "sum", "avg", "max",
                                                   "min", "product"}));
  std::string text = "shard(" + std::to_string(random.below(3));
  for (StringRef option : {"outer", "unit", "order"})
    if (random.oneIn(6))
      text += formatv(", {0} = {1}", option, 1 + random.below(4));
  return text + ")";
}

namespace {
class TextMutator {
public:
  TextMutator(StringRef text, Random &random)
      : tokens(tokenize(text)), random(random) {}

  /// Applies one random change. A change returns false if the text has no place
  /// for it, and another is tried.
  std::string run() {
    using Self = TextMutator;
    static constexpr bool (Self::*changes[])() = {
        &Self::changeNumber,    &Self::changeNumber,   &Self::changeNumber,
        &Self::changeWord,      &Self::changeWord,     &Self::changePlacement,
        &Self::changePlacement, &Self::changeMesh,     &Self::changeString,
        &Self::changeListItem,  &Self::changeListItem, &Self::changeAnyToken};
    while (!tokens.empty() && !(this->*random.pick(changes))()) {
    }
    return join(tokens, "");
  }

private:
  std::optional<size_t> find(function_ref<bool(StringRef)> matches) {
    SmallVector<size_t> found;
    for (auto [index, token] : enumerate(tokens))
      if (matches(token))
        found.push_back(index);
    return found.empty() ? std::nullopt : std::optional(random.pick(found));
  }

  bool replace(std::optional<size_t> at, StringRef with) {
    if (!at)
      return false;
    if (random.oneIn(3))
      tokens[*at] = with;
    else
      std::replace(tokens.begin(), tokens.end(), std::string(tokens[*at]),
                   with.str());
    return true;
  }

  /// The comma or bracket that ends the list item that starts at `begin`.
  size_t findItemEnd(size_t begin) const {
    int depth = 0;
    for (size_t end = begin; end < tokens.size(); ++end) {
      StringRef token = tokens[end];
      depth += is_contained({"(", "[", "{", "<"}, token);
      depth -= is_contained({")", "]", "}", ">"}, token);
      if (depth < 0 || (depth == 0 && token == ","))
        return end;
    }
    return tokens.size() - 1;
  }

  void clear(size_t begin, size_t end) {
    std::fill(tokens.begin() + begin, tokens.begin() + end, "");
  }

  bool changeNumber() {
    std::optional<size_t> at = find(isNumber);
    if (random.oneIn(4))
      return replace(at, random.pick(largeNumbers));
    return replace(at, random.oneIn(12) ? "?" : utostr(random.below(10)));
  }

  bool changeWord() {
    auto family = to_vector(split(random.pick(families), ' '));
    std::optional<size_t> at = find([&](StringRef token) {
      return !isNumber(token) && is_contained(family, token);
    });
    return replace(at, random.pick(family));
  }

  bool changeString() {
    auto isString = [](StringRef token) { return token.starts_with("\""); };
    std::optional<size_t> at = find(isString), other = find(isString);
    return other && replace(at, random.oneIn(3) ? std::string(tokens[*other])
                                                : random.pick(strings).str());
  }

  bool changePlacement() {
    std::optional<size_t> at = find([](StringRef token) {
      return is_contained({"replicate", "shard", "partial"}, token);
    });
    if (!at)
      return false;
    clear(*at, findItemEnd(*at));
    tokens[*at] = fuzz::makePlacement(random);
    return true;
  }

  /// Either resizes the mesh's first axis, or adds an axis to the mesh and to
  /// every layout.
  bool changeMesh() {
    std::optional<size_t> at =
        find([](StringRef token) { return token == "#dtensor.mesh"; });
    if (!at || *at + 2 >= tokens.size())
      return false;
    StringRef size = random.pick(
        ArrayRef<StringRef>{"1", "2", "3", "4", "5", "8", "16", "512"});
    if (random.oneIn(2)) {
      tokens[findItemEnd(*at + 2) - 1] = size;
      return true;
    }
    tokens[*at + 1] += formatv("axis{0} = {1}, ", random.below(100), size);
    for (auto [bracket, first] : zip(tokens, drop_begin(tokens)))
      if (bracket == "[" &&
          is_contained({"replicate", "shard", "partial"}, first))
        bracket += random.oneIn(2) ? "replicate, "
                                   : fuzz::makePlacement(random) + ", ";
    return true;
  }

  /// Removes or repeats one item of a list.
  bool changeListItem() {
    std::optional<size_t> at = find([](StringRef token) {
      return is_contained({",", "(", "[", "{"}, token);
    });
    if (!at || *at + 1 == tokens.size())
      return false;
    size_t begin = *at + 1, end = findItemEnd(begin);
    if (random.oneIn(2))
      tokens[*at] += join(&tokens[begin], &tokens[end], "") + ", ";
    else if (tokens[*at] == ",")
      clear(*at, end);
    else
      clear(begin, end + (tokens[end] == "," ? 1 : 0));
    return true;
  }

  bool changeAnyToken() {
    std::string other = random.oneIn(2) ? "" : random.pick(tokens);
    random.pick(tokens) = other;
    return true;
  }

  Tokens tokens;
  Random &random;
};
} // namespace

std::string fuzz::mutateText(StringRef text, Random &random) {
  return TextMutator(text, random).run();
}
