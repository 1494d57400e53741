package e2e

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"stagefs/internal/screen"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testenv"
)

// pane is a shell in a tmux server of the test's own.
type pane struct {
	t      *testing.T
	socket string
	env    []string
}

// newPane runs sh, which unlike bash does not put the terminal's modes back for a command that has not.
func newPane(t *testing.T, n *node, width, height int) pane {
	p := pane{t, testenv.TempDir(t) + "/tmux", []string{"LC_ALL=C.UTF-8", "STAGEFS_SOCKET=" + n.Socket, "STAGEFS=" + harness.Binary(t)}}
	p.tmux("new-session", "-d", "-x", fmt.Sprint(width), "-y", fmt.Sprint(height), "sh", "-i")
	t.Cleanup(func() { p.tmux("kill-server") })
	p.await(`\S`) // the prompt, before which tmux may still be setting the terminal up
	return p
}

func (p pane) tmux(args ...string) string {
	p.t.Helper()
	args = append([]string{"-S", p.socket, "-f", "/dev/null", "-u"}, args...)
	return harness.Run(p.t, harness.Command{Program: "tmux", Args: args, Env: p.env}).Want(p.t, 0).Stdout
}

func (p pane) typeLine(line string) { p.tmux("send-keys", line, "Enter") }

// await returns the screen once it matches all the patterns.
func (p pane) await(patterns ...string) string {
	p.t.Helper()
	for began := time.Now(); ; time.Sleep(50 * time.Millisecond) {
		shown := p.tmux("capture-pane", "-p")
		missing := slices.IndexFunc(patterns, func(pattern string) bool { return !regexp.MustCompile("(?m)" + pattern).MatchString(shown) })
		if missing < 0 {
			return shown
		}
		if time.Since(began) > patience {
			p.t.Fatalf("no %s on the screen:\n%s", patterns[missing], shown)
		}
	}
}

// modes has all that top changes about a terminal.
func (p pane) modes() string {
	tty := strings.TrimSpace(p.tmux("display-message", "-p", "#{pane_tty}"))
	settings := harness.Run(p.t, harness.Command{Program: "stty", Args: []string{"-g", "-F", tty}}).Want(p.t, 0).Stdout
	return settings + p.tmux("display-message", "-p", "#{alternate_on} #{cursor_flag} #{wrap_flag}")
}

// awaitShell waits until the shell has the terminal back, in these modes. Before that, top could read what is typed.
func (p pane) awaitShell(want string) {
	p.t.Helper()
	harness.Eventually(p.t, "the shell to be in the foreground", func() bool {
		return p.tmux("display-message", "-p", "#{pane_current_command}") == "sh\n"
	})
	harness.Eventually(p.t, "the terminal to be as it was", func() bool { return p.modes() == want })
}

// wantAligned requires that each version's state lies under its heading.
func wantAligned(t *testing.T, shown string, versions int) {
	t.Helper()
	var columns []int
	for _, before := range regexp.MustCompile(`(?m)^(?:(VERSION .*)STATE|(.*)ready) `).FindAllStringSubmatch(shown, -1) {
		columns = append(columns, screen.Width(before[1]+before[2]))
	}
	if len(columns) != versions+1 || len(slices.Compact(columns)) != 1 {
		t.Errorf("want %d states under their heading:\n%s", versions, shown)
	}
}

func TestTopInATerminal(t *testing.T) {
	testenv.NeedProgram(t, "tmux")
	t.Parallel()
	const wide, hostile = "画像のデータセットのとても長い名前", "evil\x1b[2J\nname"
	n := startNode(t, "")
	for _, dataset := range []string{"imagenet", wide, hostile} {
		n.write("sets/"+dataset+"/v1/file", "data")
		n.stage(dataset, "--lease", "train")
	}
	p := newPane(t, n, 80, 24)
	found := p.modes()
	const top, running = `"$STAGEFS" top --interval 200ms`, `^stagefs at .* q quits +\d\d:\d\d:\d\d$`

	p.typeLine(top)
	shown := p.await(running, `^rates +0 B/s served`, `^SOURCE .* LIMITED BY$`, `^train `, `^VERSION .* WAIT +IDLE$`,
		`^imagenet@v1 +\S+ +ready +4 B .* 0 +\S+$`, `^画像.*….*名前@v1 `, `^"evil\\x1b.*name@v1" `)
	wantAligned(t, shown, 3)
	if p.modes() == found {
		t.Error("the terminal's modes do not show that top runs")
	}

	p.tmux("resize-window", "-x", "160", "-y", "40")
	shown = p.await(`^stagefs at .{140,}:\d\d$`, `^VERSION .* SIZE .* WHY$`, `^JOB .* DETAIL$`, `^`+wide+`@v1 .* leased, staged by \S+$`)
	wantAligned(t, shown, 3)

	p.tmux("send-keys", "C-z")
	p.await("Stopped")
	p.awaitShell(found)
	p.typeLine("fg")
	p.await(running)

	n.Stop()
	p.await(`^problem +no daemon`, "Trying again")
	n.Start()
	p.await(`^rates +0 B/s served`, `^imagenet@v1 `)

	p.tmux("send-keys", "q")
	p.awaitShell(found)
	p.typeLine(`echo "q gave $?"`)
	p.await("q gave 0$")

	p.typeLine(top)
	p.await(running)
	p.tmux("send-keys", "C-c")
	p.awaitShell(found)

	p.typeLine(`clear; sh -c 'echo "pid $$"; read go; exec ` + top + `'; echo "SIGTERM gave $?"`)
	var pid int
	_, err := fmt.Sscanf(regexp.MustCompile(`pid \d+`).FindString(p.await(`pid \d+$`)), "pid %d", &pid)
	succeed(t, err)
	p.typeLine("")
	p.await(running)
	succeed(t, syscall.Kill(pid, syscall.SIGTERM))
	p.await("SIGTERM gave 143$")
	p.awaitShell(found)
}
