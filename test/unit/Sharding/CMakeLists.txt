dtensor_unit_test(ShardingTests CostModelTest.cpp LayoutTest.cpp PlannerTest.cpp
  LINK DTensorSharding)
