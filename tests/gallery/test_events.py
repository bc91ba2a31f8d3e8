"""Events from made-up frames, in which each person is a unit vector."""

from datetime import UTC, datetime
from types import SimpleNamespace

import numpy as np

from facekit import Face
from facekit.gallery.events import Events
from facekit.inference.matching import Match
from facekit.inference.scan import Scan

PEOPLE = dict(zip(("Ann", "Bob", "stranger", "other"), np.eye(4), strict=True))


def face(person, says="", quality=0.8, track=0):
    """`says` is the gallery's answer for this face, if it is not the right one."""
    name = says if says != "" else person if person in ("Ann", "Bob") else None
    problem = "is blurred" if quality < 0.5 else None
    found = Face((0, 0, 50, 50), 0.9, (), quality=quality, problem=problem)
    return found, PEOPLE[person], Match(None if problem else name, 0.5, problem=problem), track


def events_of(frames, rate=10, live=False):
    events, rows = Events(SimpleNamespace(threshold=lambda: (0.4, False))), []
    for number, faces in enumerate(frames):
        found, embeddings, matches, tracks = map(list, zip(*faces, strict=True)) if faces else [[]] * 4
        timestamp = datetime.now(UTC) if live else None
        scan = Scan("clip", found, np.array(embeddings), None, number, tracks, number / rate, timestamp)
        rows += events.add(scan, matches)
    return [(event.match.name, event.start, event.end) for event in rows + events.finish()]


def test_tracks_of_one_person_are_one_event_until_a_long_absence():
    frames = [[face("Ann")]] * 5 + [[]] * 10 + [[face("Ann", track=1)]] * 5 + [[]] * 30 + [[face("Ann", track=2)]] * 5
    assert events_of(frames) == [("Ann", 0, 1.9), ("Ann", 5, 5.4)]


def test_people_who_are_together_each_get_an_event():
    frames = [[face(person, track=track) for track, person in enumerate(PEOPLE)]] * 5
    assert events_of(frames) == [(name, 0, 0.4) for name in ("Ann", "Bob", None, None)]


def test_a_lucky_frame_does_not_name_a_stranger():
    lucky = [[face("stranger", says="Ann", quality=0.99)]]
    for position in (0, 7):
        frames = [[face("stranger")]] * position + lucky + [[face("stranger")]] * (14 - position)
        assert events_of(frames) == [(None, 0, 1.4)]


def test_the_best_faces_outvote_many_poor_ones():
    frames = [[face("Ann", says=None, quality=0.6)]] * 30 + [[face("Ann", quality=0.9)]] * 6
    assert events_of(frames) == [("Ann", 3, 3.5)]


def test_a_name_does_not_stretch_over_faces_that_cannot_be_judged():
    assert events_of([[face("Ann")]] * 10 + [[face("stranger", quality=0.1)]] * 10) == [("Ann", 0, 0.9)]
    assert events_of([[face("Ann", quality=0.1)]] * 10) == [(None, 0, 0.9)]


def test_a_moment_of_bad_alignment_is_no_stranger_but_a_reverse_shot_is():
    def interrupted(length):
        return events_of([[face("Ann")]] * 5 + [[face("stranger", track=1)]] * length + [[face("Ann", track=2)]] * 5)

    assert (interrupted(3), interrupted(10)) == ([("Ann", 0, 1.2)], [("Ann", 0, 1.9), (None, 0.5, 1.4)])


def test_a_flicker_is_no_event_but_one_frame_of_a_time_lapse_is():
    frames = [[], [], [face("Ann")], [], []]
    assert (events_of(frames), events_of(frames, rate=1)) == ([], [("Ann", 2, 2)])


def test_a_live_source_reports_without_waiting_and_once():
    assert events_of([[face("Ann")]] * 100, live=True) == [("Ann", 0, 1)]
    frames = [[face("Ann", says=None, quality=0.6)]] * 50 + [[face("Ann")]] * 50
    assert events_of(frames, live=True) == [(None, 0, 3), ("Ann", 5, 6)]
