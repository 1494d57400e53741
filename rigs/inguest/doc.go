// Package inguest is the test program that runs inside the QEMU guest, as root,
// against the built package. It changes the whole machine, so it refuses to run
// anywhere else.
package inguest
