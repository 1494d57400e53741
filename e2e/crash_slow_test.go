//go:build slow

package e2e

import "testing"

func TestSlowCrashOfEachNASRequest(t *testing.T) {
	t.Parallel()
	n := startRootNode(t, "warm = false\n")
	n.sweep(fetchingPhases, 1, n.failRequest)
}

func TestSlowCrashOfPowerAtEachStep(t *testing.T) {
	t.Parallel()
	sweepPowerCuts(t, 1)
}
