package e2e

import (
	"context"
	"slices"
	"strings"

	"stagefs/internal/api"
	"stagefs/internal/testkit/harness"
	"stagefs/internal/testkit/testtree"
	"stagefs/internal/text"
)

// stage stages version v1 of a dataset, and returns its status.
func (n *node) stage(dataset string, flags ...string) api.Status {
	n.t.Helper()
	result := n.Run(slices.Concat([]string{"stage", dataset + "@v1", "--json"}, flags)...).Want(n.t, 0)
	return harness.JSON[api.StatusList](n.t, result).Versions[0]
}

func (n *node) status(dataset string) api.Status {
	n.t.Helper()
	return harness.JSON[api.Status](n.t, n.Run("status", dataset+"@v1", "--json").Want(n.t, 0))
}

func (n *node) ready(dataset string, files testtree.Flat) string {
	n.t.Helper()
	path := n.offer(dataset, files)
	n.must(n.tryStage(n.t.Context(), dataset, api.StageRequest{}))
	return path
}

func (n *node) tryStage(ctx context.Context, dataset string, r api.StageRequest) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	r.Refs = []text.Raw{text.Raw(dataset + "@v1")}
	_, err := n.Client.Stage(ctx, r, nil)
	return err
}

func (n *node) tryEvict(ctx context.Context, dataset string) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	_, err := n.Client.Evict(ctx, api.EvictRequest{RefRequest: api.RefRequest{Ref: text.Raw(dataset + "@v1")}})
	return err
}

// evict waits while the version is busy: the kernel's word of a close comes late, and a child that
// another test forks holds this process's files until it execs.
func (n *node) evict(ref string) {
	n.t.Helper()
	harness.Eventually(n.t, ref+" to be evicted", func() bool {
		r := n.Run("evict", ref)
		return r.Code != 4 && r.Want(n.t, 0).Code == 0
	})
}

// listedRefs returns the sorted references in the JSON of ls or status.
func (n *node) listedRefs(r harness.Result) string {
	n.t.Helper()
	var refs []string
	for _, v := range harness.JSON[api.StatusList](n.t, r.Want(n.t, 0)).Versions {
		refs = append(refs, string(v.Dataset+"@"+v.Version))
	}
	slices.Sort(refs)
	return strings.Join(refs, " ")
}
