"""Step lengths and turning angles, against tracks worked out by hand."""

import numpy as np
import pandas as pd
import pytest
from numpy import nan, pi
from numpy.testing import assert_allclose

import transmod as tm

# East 3, north 4, east 2, back west 2, and then to the south-west corner of a unit square.
TRACK = pd.DataFrame({"t": range(6), "x": [0.0, 3, 3, 5, 3, 2], "y": [0.0, 0, 4, 4, 4, 3]})
STEPS = [3, 4, 2, 2, 2**0.5, nan]
ANGLES = [nan, pi / 2, -pi / 2, pi, pi / 4, nan]


def check(data, steps, angles, **options):
    found = tm.steps_and_angles(data, "x", "y", **{"time": "t", **options})
    assert_allclose(found["step"], steps)
    assert_allclose(found["angle"], angles)
    return found


@pytest.mark.parametrize("time", ["t", None])
def test_a_left_turn_is_positive_and_belongs_to_the_step_that_it_starts(time):
    check(TRACK, STEPS, ANGLES, time=time)


@pytest.mark.parametrize(("x", "y"), [(1, 0), (-1, 0), (0, 1), (0, -1), (0.1, -0.3)])
def test_a_reversal_is_plus_pi_in_every_direction(x, y):
    found = tm.steps_and_angles({"x": [0, x, 0], "y": [0, y, 0]}, "x", "y")
    assert found["angle"][1] == pi


def test_shuffled_tracks_keep_their_rows_and_do_not_join():
    mirrored = TRACK.assign(id="b", t=TRACK["t"] + 6, y=-TRACK["y"])
    order = np.random.default_rng(0).permutation(12)
    data = pd.concat([TRACK.assign(id="a"), mirrored]).iloc[order]
    angles = np.array([*ANGLES, nan, -pi / 2, pi / 2, pi, -pi / 4, nan])
    found = check(data, np.tile(STEPS, 2)[order], angles[order], groups="id")
    pd.testing.assert_frame_equal(found.drop(columns=["step", "angle"]), data)


def test_nothing_is_measured_across_a_gap():
    late = TRACK.assign(t=[0, 1, 2, 4, 5, 6])
    check(late, [3, 4, nan, 2, 2**0.5, nan], [nan, pi / 2, nan, nan, pi / 4, nan])
    check(late, STEPS, ANGLES, step="row")


@pytest.mark.parametrize("name", ["x", "y"])
def test_a_missing_coordinate_takes_two_steps_and_three_angles(name):
    data = TRACK.assign(**{name: TRACK[name].astype("Int64").mask(TRACK["t"] == 2)})
    check(data, [3, nan, nan, 2, 2**0.5, nan], [nan, nan, nan, nan, pi / 4, nan])


def test_standing_still_has_a_length_but_no_angle():
    data = pd.DataFrame({"t": range(5), "x": [0, 1, 1, 1, 0], "y": [0, 0, 0, 2, 2]})
    check(data, [1, 0, 2, 1, nan], [nan, nan, nan, pi / 2, nan])


def test_jittered_dates_snap_to_the_grid():
    times = pd.Timestamp("2024-05-01") + pd.to_timedelta([0, 61, 119, 180, 242, 300], unit="min")
    check(TRACK.assign(t=times), STEPS, ANGLES, step="1h", tolerance="5min")


def test_a_polars_frame_is_read():
    check(pytest.importorskip("polars").DataFrame(TRACK.to_dict("list")), STEPS, ANGLES)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TRACK.assign(step=1), "already have a column 'step'"),
        (TRACK.rename_axis("angle"), "already have a column 'angle'"),
        (TRACK.assign(x=[0, np.inf, 0, 0, 0, 0]), "'x' is infinite at t 1"),
        (TRACK.assign(y="north"), "'y' must hold numbers"),
        (TRACK.assign(t=0), "Duplicate rows"),
    ],
)
def test_bad_input_is_refused_by_name(data, message):
    with pytest.raises(ValueError, match=message):
        tm.steps_and_angles(data, "x", "y", time="t")
