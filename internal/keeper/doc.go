// Package keeper holds descriptors while no process serves them.
//
// The serving process speaks systemd's notification protocol through a Client
// and does not know who listens. Where systemd does not, Supervise speaks the
// other side: the process that the user started stays, holds the descriptors
// and restarts a serving child.
//
// Descriptors are plain integers, because os.File may change the blocking mode,
// which all copies of a descriptor share.
//
// Not promised: that anything survives the death of the supervisor itself, or
// that systemd keeps a descriptor. It drops them without an answer unless the
// unit sets FileDescriptorStoreMax.
package keeper

// RestartCode is the exit code of a process that has left its mounts with the
// keeper and wants a successor.
const RestartCode = 75
