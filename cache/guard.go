package cache

// guard decides which changes an open generation accepts.
type guard struct{}
