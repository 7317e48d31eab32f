dtensor_unit_test(ShardingTests LayoutTest.cpp PlannerTest.cpp LINK DTensorSharding)
