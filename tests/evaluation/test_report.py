import numpy as np

from facekit.evaluation.protocols import read_protocol
from facekit.evaluation.report import write_report
from facekit.evaluation.table import Table
from facekit.evaluation.verification import Evaluation


def test_a_report_opens_with_a_verdict_and_shows_the_worst_of_all_pairs(att, tmp_path):
    protocol = read_protocol(None, att)
    labels = np.unique(protocol.people, return_inverse=True)[1]
    listed = set(map(frozenset, protocol.pairs.tolist()))
    stranger = next(x for x in range(len(labels)) if labels[x] != labels[0] and {0, x} not in listed)
    rows = np.c_[np.eye(20)[labels], np.zeros(len(labels))]
    # Two people share something that only these two photos show.
    rows[[0, stranger], -1] = 3
    result = Evaluation("<model>", protocol, (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32))
    write_report(tmp_path / "page.html", "Title", Table.of([result.to_json()]), [result], thresholds=[0.5])
    page = (tmp_path / "page.html").read_text()
    assert "0.900, false accept" in page and page.index("&lt;model&gt; decides") < page.index("<table>")
    assert "the false-accept rate" in page and "multiply-accumulate" not in page
