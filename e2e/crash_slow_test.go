//go:build slow

package e2e

import "testing"

func TestSlowCrashOfEachNASRequest(t *testing.T) {
	t.Parallel()
	d := startDrill(t, "warm = false\n")
	d.sweep(1, d.failRequest)
}

func TestSlowCrashOfPowerAtEachStep(t *testing.T) {
	t.Parallel()
	sweepPowerCuts(t, 1)
}
