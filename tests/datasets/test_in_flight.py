"""The work in flight is bounded, and one late result does not hold back the others."""

from concurrent.futures import Future, ThreadPoolExecutor

from lensport.datasets import in_flight
from lensport.datasets.in_flight import results_of


def test_the_costs_in_flight_stay_within_the_budget_and_a_larger_item_runs_alone():
    costs, flying, seen = [3, 4, 2, 25, 5, 5, 1, 1, 1, 1, 1, 1], [], []

    class Waiting(Future):
        """Never done until it is waited for, so that nothing leaves early."""

        def done(self):
            return False

    def start(cost):
        flying.append(cost)
        seen.append(list(flying))
        future = Waiting()
        future.set_result(cost)
        return future

    results = []
    for cost in results_of(start, costs, most=4, cost=lambda cost: cost, budget=10):
        flying.remove(cost)
        results.append(cost)
    assert results == costs
    assert [3, 4, 2] in seen and [25] in seen and [1, 1, 1, 1] in seen
    assert all(len(each) <= 4 and (sum(each) <= 10 or each == [25]) for each in seen)


def test_results_pass_one_that_is_late(monkeypatch):
    monkeypatch.setattr(in_flight, "PATIENCE_SECONDS", 0)
    late, results = Future(), []
    with ThreadPoolExecutor(1) as pool:
        for result in results_of(lambda n: pool.submit(int, n) if n else late, range(9), most=3):
            results.append(result)
            if len(results) == 8:
                late.set_result(0)
    assert results == [*range(1, 9), 0]
