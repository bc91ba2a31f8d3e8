# A folder for each person, or RecordIO. To prune or distil, one flat folder will do.
root: ???
list: null
# What the model's card calls the training data. By default, the folder's name.
name: null
# null: files of a crop's size are taken as aligned, and others are aligned first.
aligned: null
detector: null
# Set false if the subfolders are not people.
labelled: true
holdout: 0.1
augment: standard
workers: null
# For a detector: the side of the windows that it learns from, and how many a photo gives in an epoch.
window: 256
windows_a_photo: 4
