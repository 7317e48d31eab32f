//===- ChoiceGraph.cpp - The choices of layout in an excerpt --------------===//

#include "AutoPlan/ChoiceGraph.h"

#include "AutoPlan/Estimate.h"
#include "Graph.h"
#include "Plan/PlanEntries.h"
#include "dtensor/Dialect/DTensor/IR/Locations.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace mlir::dtensor;
using Kind = ChoiceGraph::Node::Kind;
using End = ChoiceGraph::End;

static constexpr StringLiteral siteAttrName = "site";

/// Passes each tensor that crosses a site through a cast with the site's
/// number, which survives the inlining of the call.
static void markSites(func::FuncOp function, const PlanSpace &space) {
  function.walk([&](CallOp call) {
    Block *body = call.getBody();
    auto mark = [&](OpBuilder builder, Site::Kind kind, StringRef name,
                    Value value) -> Value {
      std::optional<unsigned> site = space.findSite(kind, call.getPath(), name);
      if (!site || !isUnplaced(value.getType()))
        return value;
      auto marker = tensor::CastOp::create(builder, call.getLoc(),
                                           value.getType(), value);
      marker->setAttr(siteAttrName, builder.getIndexAttr(*site));
      return marker;
    };
    for (auto [name, input] : llvm::zip_equal(getLeafNames(call, Side::Inputs),
                                              body->getArguments()))
      if (Value marked = mark(OpBuilder::atBlockBegin(body), Site::Kind::Input,
                              name, input);
          marked != input)
        input.replaceAllUsesExcept(marked, marked.getDefiningOp());
    for (auto [name, output] :
         llvm::zip(getLeafNames(call, Side::Outputs),
                   body->getTerminator()->getOpOperands()))
      output.set(mark(OpBuilder::atBlockTerminator(body), Site::Kind::Output,
                      name, output.get()));
  });
}

namespace {
class GraphBuilder {
public:
  GraphBuilder(ChoiceGraph &graph, const PlanSpace &space)
      : graph(graph), space(space), function(getGraph(*graph.module)) {}

  void build();

private:
  void eraseIdentities();
  RankedTensorType getCanonical(Type type, Attribute layout = {});
  unsigned addNode(Kind kind, Value value, RankedTensorType fixed = {});
  void addArgument(BlockArgument argument);
  void addOp(Operation *op);
  void addRuleOp(Operation *op, ShardingRule rule);
  void addResult(OpOperand &result);
  void addUse(OpOperand &use, End end);
  void connect();

  ChoiceGraph &graph;
  const PlanSpace &space;
  func::FuncOp function;
  SmallVector<std::pair<unsigned, SmallVector<OpOperand *>>> siteUses;
  DenseMap<Value, End> makers;
  llvm::MapVector<Value, SmallVector<End>> users;
  DenseMap<OpOperand *, End> ends;
  DenseMap<unsigned, unsigned> parameterNodes;
  llvm::StringMap<unsigned> opCounts;
  std::map<std::tuple<std::string, unsigned, std::vector<const void *>>,
           unsigned>
      opNodes;
};
} // namespace

/// Erases the casts and the round trips through a shard, which change no
/// layout. It goes backward, so that a marker's users are real ops by then.
void GraphBuilder::eraseIdentities() {
  for (Operation &op :
       llvm::make_early_inc_range(llvm::reverse(function.front()))) {
    if (isa<ToLocalOp>(op) && op.use_empty())
      op.erase();
    else if (isa<tensor::CastOp, FromLocalOp>(op)) {
      Value source = skipToLocal(op.getOpOperand(0)).get();
      Type type = op.getResult(0).getType();
      if (source.getType() != type && getPlainType(source.getType()) != type)
        continue;
      if (auto site = op.getAttrOfType<IntegerAttr>(siteAttrName))
        siteUses.emplace_back(
            site.getInt(),
            llvm::to_vector(llvm::make_pointer_range(op.getUses())));
      op.getResult(0).replaceAllUsesWith(source);
      op.erase();
    }
  }
}

/// `type` with `layout`, or else with its own layout, or else replicated.
RankedTensorType GraphBuilder::getCanonical(Type type, Attribute layout) {
  if (layout)
    type = cast<RankedTensorType>(type).cloneWithEncoding(layout);
  return isPlaced(type) ? getPlacedType(type, space.mesh, getLayout(type))
                        : getReplicatedType(type, space.mesh);
}

unsigned GraphBuilder::addNode(Kind kind, Value value, RankedTensorType fixed) {
  graph.nodes.push_back({kind, {value}, fixed});
  return graph.nodes.size() - 1;
}

void GraphBuilder::addUse(OpOperand &use, End end) {
  ends[&use] = end;
  users[use.get()].push_back(end);
}

void GraphBuilder::addArgument(BlockArgument argument) {
  if (!isGlobal(argument.getType()))
    return;
  RankedTensorType type = getCanonical(
      argument.getType(),
      function.getArgAttr(argument.getArgNumber(), attr_names::layout));
  argument.setType(getReplicatedType(type, space.mesh));
  std::optional<unsigned> site = space.findSite(argument);
  if (!site) {
    makers[argument] = {addNode(Kind::Source, argument, type)};
    return;
  }
  auto [found, isNew] = parameterNodes.try_emplace(*site, graph.nodes.size());
  End end = makers[argument] = {found->second};
  if (!isNew) {
    graph.nodes[end.node].values.push_back(argument);
    return;
  }
  addNode(Kind::Source, argument);
  graph.crossings.push_back({*site, end, end, {}});
}

void GraphBuilder::addRuleOp(Operation *op, ShardingRule rule) {
  StringRef path = getModulePath(op->getLoc()).value_or("");
  std::vector<const void *> types = {op->getName().getAsOpaquePointer()};
  forEachTensor(op, rule, [&](Value tensor, const ShardingRule::Dims &) {
    types.push_back(tensor.getType().getAsOpaquePointer());
  });
  auto [found, isNew] = opNodes.try_emplace(
      {space.excerpt.getFirstPath(path), opCounts[path]++, std::move(types)},
      graph.nodes.size());
  unsigned node = found->second;
  if (isNew)
    addNode(Kind::Op, op->getResult(0));
  else
    graph.nodes[node].values.push_back(op->getResult(0));
  for (OpResult result : op->getResults())
    makers[result] = {node, result.getResultNumber()};
  for (auto [port, operand] : llvm::enumerate(rule.operands))
    if (operand.isRead)
      addUse(*operand.use, {node, static_cast<unsigned>(port)});
  graph.rules[op] = std::move(rule);
}

void GraphBuilder::addResult(OpOperand &result) {
  OpOperand &use = skipToLocal(result);
  if (!isGlobal(use.get().getType()))
    return;
  unsigned index = result.getOperandNumber();
  Attribute layout = function.getResultAttr(index, attr_names::layout);
  bool isFree = !layout && (!space.returnsWholeTensors ||
                            function.getResultAttr(index, attr_names::state));
  addUse(use, {addNode(Kind::Sink, use.get(),
                       isFree ? RankedTensorType()
                              : getCanonical(use.get().getType(), layout))});
}

void GraphBuilder::addOp(Operation *op) {
  SmallVector<RankedTensorType> demanded(op->getNumResults());
  for (auto [result, type] : llvm::zip_equal(op->getResults(), demanded)) {
    if (!isGlobal(result.getType()))
      continue;
    type = getCanonical(result.getType());
    result.setType(getReplicatedType(type, space.mesh));
  }
  if (op->getNumResults() == 0 || isBlank(op->getResult(0)))
    return;
  if (isa<RedistributeOp, FromLocalOp>(op) &&
      isGlobal(op->getOperand(0).getType())) {
    End relay = {addNode(Kind::Relay, op->getResult(0), demanded.front())};
    addUse(op->getOpOperand(0), relay);
    makers[op->getResult(0)] = relay;
    return;
  }
  std::optional<ShardingRule> rule =
      llvm::all_of(op->getResultTypes(), isGlobal)
          ? getShardingRule(op, *graph.shapes)
          : std::nullopt;
  if (rule)
    return addRuleOp(op, std::move(*rule));
  // The op runs whole on every rank, unless it takes or gives local shards.
  Attribute layout =
      isa<ToLocalOp>(op) ? getLayoutAttr(op->getResultTypes()[0]) : nullptr;
  for (Value input : getInputs(op))
    if (isGlobal(input.getType()))
      users[input].push_back(
          {addNode(Kind::Sink, input, getCanonical(input.getType(), layout))});
  for (auto [result, type] : llvm::zip_equal(op->getResults(), demanded))
    if (type)
      makers[result] = {addNode(Kind::Source, result, type)};
}

void GraphBuilder::connect() {
  DenseMap<Value, End> sharers;
  for (auto &[tensor, its] : users) {
    auto maker = makers.find(tensor);
    if (maker == makers.end())
      continue;
    End from = maker->second;
    if (its.size() > 1) {
      from = {addNode(Kind::Relay, tensor)};
      graph.edges.push_back({tensor, maker->second, from});
    }
    sharers[tensor] = from;
    for (End user : its)
      graph.edges.push_back({tensor, from, user});
  }
  for (const auto &[site, uses] : llvm::reverse(siteUses)) {
    if (uses.empty() || !sharers.contains(uses.front()->get()))
      continue;
    Value tensor = uses.front()->get();
    ChoiceGraph::Crossing crossing = {
        site, makers[tensor], sharers[tensor], {}};
    for (OpOperand *use : uses)
      if (auto end = ends.find(use); end != ends.end())
        crossing.users.push_back(end->second);
    graph.crossings.push_back(std::move(crossing));
  }
}

void GraphBuilder::build() {
  eraseIdentities();
  graph.shapes = std::make_unique<Shapes>(function);
  for (BlockArgument argument : function.getArguments())
    addArgument(argument);
  for (Operation &op : function.front().without_terminator())
    addOp(&op);
  for (OpOperand &result : function.front().getTerminator()->getOpOperands())
    addResult(result);
  connect();
}

FailureOr<ChoiceGraph> ChoiceGraph::create(const PlanSpace &space) {
  ChoiceGraph graph;
  graph.module = space.excerpt.module.get().clone();
  markSites(getGraph(*graph.module), space);
  ScopedDiagnosticHandler silencer(
      space.mesh.getContext(), [](Diagnostic &message) {
        return failure(message.getSeverity() == DiagnosticSeverity::Error);
      });
  if (failed(flatten(*graph.module, space.excerpt)))
    return failure();
  GraphBuilder(graph, space).build();
  return graph;
}
