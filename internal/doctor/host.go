package doctor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"stagefs/internal/api"
	"stagefs/internal/source"
	"stagefs/internal/text"
)

const (
	mountType = "fuse.stagefs"
	// The first releases of systemd with RestartKillSignal= and with FDPOLL=0.
	systemdWithRestartSignal = 244
	systemdWithFDPoll        = 246
)

// hostChecks looks at the node's other software. All but updatedb matter only to a daemon that serves all users.
func (n Node) hostChecks(ctx context.Context, info *api.Info) []check {
	root := os.DirFS("/")
	mount, shared := "", false
	switch {
	case info != nil:
		mount, shared = string(info.Mount), info.Shared
	case n.Config != nil:
		mount, shared = n.Config.Mount, true
	}
	checks := []check{{func() []Finding { return updatedbFindings(root, mount) }, Finding{Check: "updatedb", Fix: "look for the system disk's errors in dmesg"}}}
	if !shared {
		return checks
	}
	return append(checks,
		check{func() []Finding { return serviceFindings(ctx, root) }, Finding{Check: "systemd", Fix: "see whether `systemctl --version` answers"}},
		check{func() []Finding { return n.groupFindings(ctx, root) }, Finding{Check: "groups", Fix: nameServiceFix}})
}

func serviceFindings(ctx context.Context, root fs.FS) []Finding {
	if _, err := fs.Stat(root, "run/systemd/system"); err != nil {
		return nil
	}
	banner, _ := exec.CommandContext(ctx, "systemctl", "--version").Output()
	return slices.Concat(systemdFindings(string(banner)), selinuxFindings(root))
}

// systemdFindings judges the output of `systemctl --version`.
func systemdFindings(banner string) []Finding {
	var version int
	if _, err := fmt.Sscanf(banner, "systemd %d", &version); err != nil {
		return nil
	}
	const drops = "drops the stored descriptor of a mount that is not yet or no longer connected"
	name := "version " + strconv.Itoa(version)
	switch {
	case version < systemdWithRestartSignal:
		return []Finding{{"systemd", Warn, name + " unmounts when it restarts the unit, which fails running jobs, and " + drops,
			"replace the daemon only with `" + handOverCommand + "`, as the package's upgrade does"}}
	case version < systemdWithFDPoll:
		return []Finding{{"systemd", Warn, name + " " + drops,
			"none is needed: the next daemon repairs such a mount, and says so in its log; systemd 246 keeps them all"}}
	}
	return []Finding{{Check: "systemd", Level: OK, Detail: name}}
}

var policyName = regexp.MustCompile(`(?m)^\s*SELINUXTYPE=(\S+)`)

// selinuxFindings looks for the module in the policy store, which has a directory for each priority.
func selinuxFindings(root fs.FS) []Finding {
	enforce, _ := fs.ReadFile(root, "sys/fs/selinux/enforce")
	if strings.TrimSpace(string(enforce)) != "1" {
		return nil
	}
	policy := "targeted"
	settings, _ := fs.ReadFile(root, "etc/selinux/config")
	if match := policyName.FindSubmatch(settings); match != nil {
		policy = string(match[1])
	}
	store := "var/lib/selinux/" + policy + "/active/modules"
	if _, err := fs.ReadDir(root, store); errors.Is(err, fs.ErrPermission) {
		return []Finding{{Check: "selinux", Level: OK, Detail: "enforcing; only root can see whether the stagefs module is loaded"}}
	}
	const risk = ", so systemd may be refused the mounts' descriptors, and a restart or a crash then fails running jobs"
	const handOver = "`, then drain the node and run `" + handOverCommand + "`"
	copies, _ := fs.Glob(root, store+"/*/stagefs")
	switch {
	case slices.Contains(copies, store+"/disabled/stagefs"):
		return []Finding{{"selinux", Warn, "enforcing with the stagefs module disabled" + risk, "run `semodule -e stagefs" + handOver}}
	case len(copies) == 0:
		return []Finding{{"selinux", Warn, "enforcing without the stagefs module" + risk,
			"run `semodule -X 200 -i /usr/share/selinux/packages/stagefs.cil" + handOver}}
	}
	return []Finding{{Check: "selinux", Level: OK, Detail: "enforcing, with the stagefs module"}}
}

const nameServiceFix = "make `id USER` work for root on this node: check sssd or nslcd, and the passwd and group lines of /etc/nsswitch.conf"

// groupFindings asks for the groups of the users that doctor knows of: the caller, and those of the rules.
func (n Node) groupFindings(ctx context.Context, root fs.FS) []Finding {
	var users []string
	if uid := os.Getuid(); uid != 0 {
		users = append(users, strconv.Itoa(uid))
	}
	if n.Config != nil {
		for _, rule := range n.Config.Rules {
			if rule.User != "" && !slices.Contains(users, rule.User) {
				users = append(users, rule.User)
			}
		}
	}
	switches, _ := fs.ReadFile(root, "etc/nsswitch.conf")
	findings := nsswitchFindings(string(switches))
	for _, user := range users {
		id, err := source.UserIdentity(ctx, user)
		findings = append(findings, userFindings(user, id, err)...)
	}
	return findings
}

// userFindings judges a lookup. An account always has its primary group, so no groups means no account.
func userFindings(user string, id source.Identity, err error) []Finding {
	if err == nil && len(id.Groups) > 0 {
		return nil
	}
	detail := "the name service gives no groups for user " + text.Printable(user)
	if err != nil {
		detail += " (" + err.Error() + ")"
	}
	return []Finding{{"groups", Warn, detail + ", so a prolog or a rule cannot stage data that is behind a group", nameServiceFix}}
}

var groupServices = regexp.MustCompile(`(?m)^\s*group:([^#\n]*)`)

// nsswitchFindings finds a node that knows its users only through nss_slurm, which answers only inside a job's step.
func nsswitchFindings(switches string) []Finding {
	match := groupServices.FindStringSubmatch(switches)
	if match == nil {
		return nil
	}
	services := strings.Fields(match[1])
	isDirectory := func(service string) bool {
		isAction := strings.ContainsAny(service, "[=]")
		return !isAction && !slices.Contains([]string{"slurm", "files", "systemd"}, service)
	}
	if !slices.Contains(services, "slurm") || slices.ContainsFunc(services, isDirectory) {
		return nil
	}
	return []Finding{{"groups", Warn, "groups that are not in /etc/group come only from nss_slurm, which does not answer a prolog",
		"add sss or ldap to /etc/nsswitch.conf, or have jobs stage data that is behind a group with `stagefs run`"}}
}
