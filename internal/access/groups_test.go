package access

import (
	"context"
	"os"
	"testing"

	"stagefs/fusefs"
	"stagefs/internal/source"
)

func TestProcessWithFewerGroups(t *testing.T) {
	for name, c := range map[string]struct {
		account           []int
		failure           error
		running, admitted bool
	}{
		"the account has the group":       {account: []int{1002, 2000}, admitted: true},
		"the account has lost it":         {account: []int{1002}, running: true},
		"no account, and the job runs":    {running: true, admitted: true},
		"no account, and the job is over": {},
		"the name service is down":        {failure: errDown, admitted: true},
	} {
		t.Run(name, func(t *testing.T) {
			g := newStagedGuard(t)
			g.authority.accounts.lookUp = func(context.Context, uint32) ([]int, error) { return c.account, c.failure }
			g.authority.accounts.running = func(who source.Identity) bool { return c.running && who.Equal(bob) }
			check(t, os.Chown(g.path, 0, 2000), os.Chmod(g.path, 0o750), g.Admit(t.Context(), bob))
			g.SetPerUser()
			file, contained := g.node(t, "open"), source.Identity{UID: bob.UID, GID: bob.GID}
			g.judge(t.Context(), bob, file)
			g.Sweep(g.clock.advance(2 * life))
			if rights := g.judge(t.Context(), contained, file); (rights&fusefs.Read != 0) != c.admitted {
				t.Errorf("the verdict on a file is %v", rights)
			}
			if err := g.Admit(t.Context(), contained); (err == nil) != c.admitted || g.HasGrant(bob.UID) != c.admitted {
				t.Errorf("the gate gave %v, and has the grants %v", err, g.Grants())
			}
		})
	}
}
