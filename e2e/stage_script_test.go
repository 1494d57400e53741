package e2e

import (
	"path/filepath"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
)

// Each script has a daemon of its own, mounted at $MNT, whose source is nas/{dataset}/{version} among the script's files.
func TestStageScripts(t *testing.T) {
	t.Parallel()
	testenv.NeedFUSE(t)
	binary, work := harness.Binary(t), testenv.TempDir(t)
	testscript.Run(t, testscript.Params{
		Dir: "testdata/stage",
		Setup: func(env *testscript.Env) error {
			p, err := harness.Launch(harness.Options{
				Dir: filepath.Join(work, filepath.Base(env.WorkDir)), Sources: []string{env.WorkDir + "/nas/{dataset}/{version}"},
			})
			if err != nil {
				return err
			}
			env.Defer(func() {
				if err := p.Close(); err != nil {
					env.T().Fatal(err)
				}
			})
			env.Setenv("PATH", filepath.Dir(binary)+":"+env.Getenv("PATH"))
			env.Setenv("STAGEFS_SOCKET", p.Socket)
			env.Setenv("MNT", p.Mount)
			return nil
		},
	})
}
