"""Weight formats, the Backend protocol, and the back ends that implement it."""
