import math

from coda_sglang.policy.admission.forecast import Forecast, Place, QueueKind
from tests.support.candidates import candidate

SHORT, LONG = (0, 0), (0, 5)


def taught(place, every_s, *, starts=True):
    """For ten minutes, a request in this place leaves the queue at even steps."""
    forecast = Forecast()
    for number in range(600 // every_s):
        request = candidate(0, number, admitted_ms=1.0 if starts else None)
        forecast.observe({request: place}, every_s * 1e3)
    return forecast


def waits_s(forecast, *places, deadline_s=math.inf):
    return [ms / 1e3 for ms in forecast.waits_ms(list(places), lambda _: deadline_s * 1e3)]


def test_the_wait_grows_with_the_place_and_with_the_time_between_starts():
    place = Place(QueueKind.PARKED, SHORT)
    first, second = waits_s(taught(place, 10), place, place)
    assert 10 <= first <= 20 and second == 2 * first
    assert 2.5 * first < waits_s(taught(place, 30), place)[0] < 3.5 * first


def test_a_long_task_that_shorter_ones_keep_passing_waits_for_about_its_deadline():
    forecast = taught(Place(QueueKind.PARKED, SHORT), 5)
    assert 150 < waits_s(forecast, Place(QueueKind.PARKED, LONG), deadline_s=200)[0] <= 200
    assert 40 < waits_s(forecast, Place(QueueKind.PARKED, LONG, 150_000), deadline_s=200)[0] <= 50


def test_the_forecast_passes_the_deadline_if_the_queue_is_too_long():
    place = Place(QueueKind.AT_DOOR, SHORT)
    assert waits_s(taught(place, 30), *[place] * 60, deadline_s=400)[-1] > 1000


def test_neither_another_queue_nor_clients_that_give_up_make_a_queue_look_fast():
    place = Place(QueueKind.AT_DOOR, SHORT)
    for forecast in (taught(place, 5, starts=False), taught(Place(QueueKind.QUEUED, SHORT), 5)):
        assert waits_s(forecast, place)[0] >= 300
