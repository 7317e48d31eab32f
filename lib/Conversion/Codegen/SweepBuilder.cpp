//===- SweepBuilder.cpp - The steps of taking a row through sweeps --------===//

#include "Codegen/SweepBuilder.h"

using namespace mlir;
using namespace mlir::dtensor;
using Sweep = RowNest::Sweep;
using Use = RowNest::Use;

void SweepBuilder::beginRow(const Position &row) {
  scalars.assign(rows.roles.size(), nullptr);
  for (auto [index, role] : llvm::enumerate(rows.roles))
    if (!role.nest && !role.writer)
      scalars[index] =
          role.isIndex ? row[index] : accesses.load(index, row, {});
}

void SweepBuilder::endRow(const Position &row) {
  for (auto [index, role, access] :
       llvm::enumerate(rows.roles, rows.getRows().accesses))
    if (!role.nest && role.writer && access.pointer)
      accesses.store(index, row, {}, scalars[index]);
}

void SweepBuilder::runOnRow(const Sweep &sweep, Value isActive) {
  BodyTranslator body(builder, context, /*lanes=*/1, isActive);
  for (const Use &input : sweep.inputs)
    body.bind(input.value, scalars[input.access]);
  for (auto [output, value] :
       llvm::zip_equal(sweep.outputs, body.translate(*sweep.body)))
    scalars[output.access] = value;
}

Values SweepBuilder::evaluate(const Sweep &sweep, const Position &position,
                              const Lanes &lanes, ValueRange accumulators,
                              Registers &registers) {
  const LoopNest &nest = rows.nests[sweep.nest.value_or(0)];
  BodyTranslator body(builder, context, lanes.count, lanes.mask);
  for (auto [value, access, combiner] : sweep.inputs) {
    const RowNest::Role &role = rows.roles[access];
    if (!role.nest) {
      body.bind(value, scalars[access]);
      continue;
    }
    if (role.isIndex) {
      body.bindIndex(value, position[access],
                     nest.carried.back().strides[access]);
      continue;
    }
    if (!registers[access] && role.writer && !nest.accesses[access].pointer) {
      const Sweep &writer = rows.sweeps[*role.writer];
      evaluate(writer, position, lanes, getIdentities(writer), registers);
    }
    if (!registers[access])
      registers[access] = accesses.load(access, position, lanes);
    body.bind(value, registers[access]);
  }
  for (auto [output, value] : llvm::zip_equal(sweep.getReduced(), accumulators))
    body.bind(output.value, value);

  Values next;
  for (auto [output, value] :
       llvm::zip_equal(sweep.outputs, body.translate(*sweep.body)))
    if (output.combiner)
      next.push_back(value);
    else
      registers[output.access] = builder.broadcast(value, lanes.count);
  return next;
}

void SweepBuilder::store(const Sweep &sweep, const Position &position,
                         const Lanes &lanes, const Registers &registers) {
  for (const Use &output : sweep.outputs)
    if (registers[output.access] &&
        rows.getRows().accesses[output.access].pointer)
      accesses.store(output.access, position, lanes, registers[output.access]);
}

Values SweepBuilder::getIdentities(const Sweep &sweep) {
  return llvm::map_to_vector<4>(sweep.getReduced(), [&](const Use &output) {
    return getIdentity(builder, output.combiner);
  });
}

void SweepBuilder::finish(const Sweep &sweep, ValueRange totals) {
  for (auto [output, total] : llvm::zip_equal(sweep.getReduced(), totals))
    scalars[output.access] =
        applyCombiner(builder, context, output.combiner,
                      rows.getRows().accesses[output.access].initial, total);
}
