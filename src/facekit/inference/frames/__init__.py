"""Pictures from video files, cameras and streams, and back into a video file."""
