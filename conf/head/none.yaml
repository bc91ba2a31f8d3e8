# With a teacher, and no use of labels.
{}
