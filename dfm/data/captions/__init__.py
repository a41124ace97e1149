"""Find the media in a folder, and what each shows, in whichever layout the captions come."""
