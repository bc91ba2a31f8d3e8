"""The reports' terms, for a reader who is new to face recognition."""

from facekit.evaluation.table import Table

# By words that a row of the table contains.
_TERMS = {
    "Ten-fold accuracy": (
        "Ten-fold accuracy",
        "The share of pairs of photos that are rightly called the same person or different people. Half of the pairs "
        "are of each kind. They are split into ten parts (folds), and each part is judged at the threshold that is "
        "best for the other nine. It flatters a model, since in use nearly all pairs are of different people.",
    ),
    "threshold": (
        "Threshold",
        "A model turns each face into a vector, its embedding. Two faces are taken for one person if the cosine "
        "between their embeddings is at least the threshold. The stored one is what facekit verify uses.",
    ),
    "FAR": (
        "FAR, the false-accept rate",
        "The share of pairs of different people that are taken for one person. 1e-4 is one pair in 10,000.",
    ),
    "TAR": (
        "TAR, the true-accept rate",
        "The share of pairs of the same person that are accepted, at the threshold that gives the stated FAR. Damage "
        "to a model shows here first. “All pairs” compares every photo with every other, and not only listed pairs.",
    ),
    "Equal error": (
        "Equal error rate",
        "The share of mistakes at the threshold where false accepts and false rejects are equally common.",
    ),
    "Rank-1": ("Rank-1", "How often the photo most similar to a given one shows the same person."),
    "turned faces": (
        "Turned, small and blurred faces",
        "Hard faces lose more than the average shows. The turned ones are real photos, the small and blurred ones are "
        "spoilt copies, and each is compared with ordinary photos of its person at the threshold that gives the stated "
        "FAR on all faces. For a detector, small faces are those under 32 pixels, and only blurred photos are copies.",
    ),
    "gallery:": (
        "Gallery",
        "A test of naming people: some of them are enrolled, and the other photos are searched for among them.",
    ),
    "Cosine to": (
        "Cosine to the parent",
        "How closely this model's embeddings follow those of the model that it was made from. 1 means that they are "
        "the same. It needs no labels, and is not an accuracy.",
    ),
    "AP,": (
        "AP, average precision",
        "The share of detections that are real faces, averaged over all thresholds from strict to lenient. 100% means "
        "that every marked face is found before any false one.",
    ),
    "Landmark": (
        "Landmarks",
        "The eyes, the nose and the corners of the mouth, by which a face is aligned. Distances are given as a share "
        "of the face's size.",
    ),
    "MACs": ("MACs", "The multiply-accumulate operations for one picture: arithmetic, whatever the hardware."),
    "Latency": (
        "Latency",
        "The time for one picture on the machine that made this report, with the runtime and threads listed under it.",
    ),
}


def terms_in(table: Table) -> dict[str, str]:
    """Each term that the table uses, with its meaning."""
    return dict(term for words, term in _TERMS.items() if any(words in label for label in table.rows))


def at_rate(far: float) -> str:
    return f"At a threshold that lets 1 in {round(1 / far):,} pairs of different people through"
